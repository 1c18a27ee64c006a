//! The two classes that export the buffer protocol.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use routed_experts_core::{self as core, IdType, Memory, RoutedRows, RowFormat, Shape, Storage, View, fail};

use crate::errors::Result;
use crate::foreign::{Buffer, exporter_of};
use crate::{Any, detach_if_large};

/// Flat bytes that the core allocated, or a `bytes` of ids together with what is known about its rows.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct OwnedBytes {
    /// Only keeps the memory alive. Writable memory has no other holder, so `bytes` is the only way to it.
    _owner: Box<dyn Send + Sync>,
    bytes: AtomicPtr<u8>,
    size: usize,
    writable: bool,
    routed: Option<RoutedRows>,
}

impl OwnedBytes {
    pub fn new(mut storage: Storage, writable: bool) -> Self {
        let (size, bytes) = (storage.bytes().len(), AtomicPtr::new(storage.bytes_mut().as_mut_ptr()));
        Self { _owner: Box::new(storage), bytes, size, writable, routed: None }
    }

    pub fn read_only(view: View) -> Self {
        let (size, bytes) = (view.bytes().len(), AtomicPtr::new(view.bytes().as_ptr().cast_mut()));
        Self { routed: view.routed.clone(), _owner: Box::new(view), bytes, size, writable: false }
    }

    /// Shares the memory of `ids`, and looks once at which of its rows are routed.
    fn sharing(ids: &Bound<'_, PyBytes>, format: RowFormat) -> Self {
        let contents = ids.as_bytes();
        let routed = Some(detach_if_large(ids.py(), contents.len(), || RoutedRows::find(contents, format)));
        let (size, bytes) = (contents.len(), AtomicPtr::new(contents.as_ptr().cast_mut()));
        Self { _owner: Box::new(ids.clone().unbind()), bytes, size, writable: false, routed }
    }
}

#[pymethods]
impl OwnedBytes {
    unsafe fn __getbuffer__(slf: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { bytes, size, writable, .. } = slf.get();
        let (bytes, readonly) = (bytes.load(Ordering::Relaxed).cast(), c_int::from(!writable));
        // SAFETY: `view` comes from the interpreter. It takes a reference to `slf`, which owns the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), bytes, *size as isize, readonly, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

#[pyfunction]
pub fn release_pool() -> usize {
    core::release_pool()
}

/// The base of `RoutedExperts`: flat bytes, exported again as a read-only 3-D array.
#[pyclass(frozen, subclass, module = "routed_experts._core")]
pub struct Rows {
    buffer: Arc<Buffer>,
    id_type: IdType,
    /// How many of the first rows are known to be routed. Zero for memory that could change.
    pub routed_rows: usize,
    dims: [isize; 3],
    strides: [isize; 3],
    format: &'static CStr,
    #[pyo3(get)]
    _bytes: Py<PyAny>,
    /// The rows, layers and top_k.
    #[pyo3(get)]
    shape: (usize, usize, usize),
    /// "int16" or "uint8".
    #[pyo3(get)]
    dtype: &'static str,
    /// The position of the token that row 0 belongs to.
    #[pyo3(get)]
    start: usize,
    /// How many rows at the end are filler.
    #[pyo3(get)]
    padding: usize,
}

impl Rows {
    /// These rows as the core reads them, without a trip through Python values.
    pub fn source(&self, field: &str) -> core::Result<core::Source> {
        let (rows, layers, top_k) = self.shape;
        core::Source::raw(field, self.buffer.clone(), Shape::new(rows, layers, top_k)?, self.id_type)?
            .placed(Some(self.start), self.padding)
    }
}

#[pymethods]
impl Rows {
    #[new]
    fn new(
        mut bytes: Any<'_>,
        shape: (usize, usize, usize),
        dtype: &str,
        start: usize,
        padding: usize,
    ) -> Result<Self> {
        let (rows, layers, top_k) = shape;
        let id_type = IdType::parse(dtype.as_bytes(), IdType::STORED)?;
        let (mut buffer, checked_shape) = (Buffer::new(&bytes, "data")?, Shape::new(rows, layers, top_k)?);
        let (width, row_format) = (id_type.width(), RowFormat::new(checked_shape, id_type));
        if buffer.size() != checked_shape.ids() * width {
            fail!(Format, "data: {} bytes do not match shape {shape:?}", buffer.size());
        }
        let (mut exporter, mut routed_rows) = (exporter_of(&bytes)?, 0);
        // Views are cut from `_bytes`. So a `bytes` is wrapped, for them to find what is known about its rows.
        if let Ok(whole) = exporter.cast_exact::<PyBytes>()
            && whole.as_bytes().len() == buffer.size()
        {
            exporter = Bound::new(bytes.py(), OwnedBytes::sharing(whole, row_format))?.into_any();
            bytes = exporter.clone();
        }
        if let Ok(OwnedBytes { writable: false, routed, .. }) = exporter.cast_exact().map(Bound::get) {
            // SAFETY: a read-only `OwnedBytes` never writes to its memory, and refuses to export it for writing.
            unsafe { buffer.assume_stable() };
            routed_rows = routed.as_ref().map_or(0, |known| known.rows_from(buffer.as_ptr().addr(), row_format));
        }
        Ok(Self {
            buffer: Arc::new(buffer),
            id_type,
            routed_rows: routed_rows.min(rows),
            dims: [rows, layers, top_k].map(|dim| dim as isize),
            strides: [layers * top_k * width, top_k * width, width].map(|stride| stride as isize),
            format: if id_type == IdType::I16 { c"h" } else { c"B" },
            _bytes: bytes.unbind(),
            shape,
            dtype: id_type.name(),
            start,
            padding,
        })
    }

    unsafe fn __getbuffer__(slf: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (this, wants) = (slf.get(), |flag: c_int| flags & flag == flag);
        let (bytes, size) = (this.buffer.as_ptr().cast::<c_void>(), this.buffer.size() as isize);
        if wants(ffi::PyBUF_F_CONTIGUOUS) {
            return Err(PyBufferError::new_err("routing is C-contiguous"));
        }
        // SAFETY: `view` comes from the interpreter, and a request to write is refused. The view takes a
        // reference to `slf`, which is frozen and holds the bytes, dims and strides that it points to.
        // `new` checked that they describe exactly `size` bytes.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, slf.as_ptr(), bytes, size, 1, flags) != 0 {
                return Err(PyErr::fetch(slf.py()));
            }
            if wants(ffi::PyBUF_ND) {
                let view = &mut *view;
                (view.ndim, view.itemsize, view.shape) = (3, this.strides[2], this.dims.as_ptr().cast_mut());
                view.strides =
                    if wants(ffi::PyBUF_STRIDES) { this.strides.as_ptr().cast_mut() } else { ptr::null_mut() };
                view.format = if wants(ffi::PyBUF_FORMAT) { this.format.as_ptr().cast_mut() } else { ptr::null_mut() };
            }
        }
        Ok(())
    }
}
