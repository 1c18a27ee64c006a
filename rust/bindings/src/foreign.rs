//! Memory that Python objects own. Only `str`, `bytes` and our own results are trusted not to change.

use std::ops::Range;
use std::sync::Arc;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyMemoryView, PyString};
use routed_experts_core::{Memory, error, fail};

use crate::Any;
use crate::args::type_name;
use crate::errors::Result;
use crate::text::Text;

/// Borrows the bytes of a `str` or of a contiguous buffer.
pub fn borrow(object: &Any<'_>, field: &str) -> Result<Arc<dyn Memory>> {
    if let Ok(text) = object.cast_exact::<Text>() {
        return Ok(text.get().0.clone());
    }
    let Ok(text) = object.cast::<PyString>() else { return Ok(Arc::new(Buffer::new(object, field)?)) };
    let text = PyBackedStr::try_from(text.clone()).map_err(|_| error!(Format, "{field}: the text is not ASCII"))?;
    Ok(Arc::new(Str(text)))
}

/// The object whose memory a buffer shows: a memoryview's base, or else the object itself.
pub fn exporter_of<'py>(object: &Any<'py>) -> PyResult<Any<'py>> {
    match object.cast_exact::<PyMemoryView>() {
        Ok(view) => view.getattr(intern!(object.py(), "obj")),
        Err(_) => Ok(object.clone()),
    }
}

struct Str(PyBackedStr);

impl Memory for Str {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn stable(&self) -> Option<&[u8]> {
        Some(self.0.as_bytes())
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.0.as_bytes()[offset..offset + out.len()]);
    }
}

/// A C-contiguous buffer. While it is held, its exporter may neither free nor resize it.
pub struct Buffer {
    export: PyUntypedBuffer,
    is_stable: bool,
}

impl Buffer {
    pub fn new(object: &Any<'_>, field: &str) -> Result<Self> {
        let export = match PyUntypedBuffer::get(object) {
            Ok(export) if export.is_c_contiguous() => export,
            _ => {
                fail!(Format { field: field }, "{field}: expected text or contiguous bytes, got {}", type_name(object))
            }
        };
        // A read-only flag proves nothing: the view may wrap memory that another thread can write.
        Ok(Self { export, is_stable: exporter_of(object)?.is_exact_instance_of::<PyBytes>() })
    }

    /// Lets the bytes be read in place, as those of a `bytes` are.
    ///
    /// # Safety
    /// The exporter must never change them, nor lend them for writing.
    pub unsafe fn assume_stable(&mut self) {
        self.is_stable = true;
    }

    pub fn as_ptr(&self) -> *mut u8 {
        if self.size() == 0 { std::ptr::dangling_mut::<u64>().cast() } else { self.export.buf_ptr().cast() }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.as_ptr().addr()..self.as_ptr().addr() + self.size()
    }

    /// Calls `write` with the bytes, unless they are read-only. The caller must first check that none of `write`'s
    /// inputs overlaps [`Self::addresses`].
    pub fn write<T>(&mut self, write: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        if self.export.readonly() {
            return None;
        }
        // SAFETY: the export is held, writable, contiguous and `size()` bytes long, and `write` has no other
        // way to it. As with numpy's `out=`, another Python thread could still write to it. That can only
        // change the ids stored there, and no address or length is ever computed from those.
        Some(write(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.size()) }))
    }
}

impl Memory for Buffer {
    fn size(&self) -> usize {
        self.export.len_bytes()
    }

    fn stable(&self) -> Option<&[u8]> {
        // SAFETY: the export is held, contiguous and `size()` bytes long, and a stable one never changes.
        self.is_stable.then(|| unsafe { std::slice::from_raw_parts(self.as_ptr(), self.size()) })
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        assert!(offset <= self.size() && out.len() <= self.size() - offset, "read past the end of a buffer");
        // SAFETY: the range is within the held export. No reference to it is formed, and any bytes are
        // valid, so a concurrent write can tear the copy but nothing else.
        unsafe { std::ptr::copy(self.as_ptr().add(offset), out.as_mut_ptr(), out.len()) }
    }

    fn address(&self) -> Option<*const u8> {
        Some(self.as_ptr())
    }
}
