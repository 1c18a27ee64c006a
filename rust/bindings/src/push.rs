//! Reads a body that arrives in pieces.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use routed_experts_core::decode::push::{self, Item};
use routed_experts_core::{self as core, Memory, error};

use crate::Any;
use crate::args::Options;
use crate::detach_if_large;
use crate::document::Document;
use crate::errors::Result;
use crate::foreign::Buffer;

/// A buffer that could change is copied this much at a time, which stays in cache.
const COPIED: usize = 64 << 10;

#[pyclass(module = "routed_experts._core")]
pub struct BodyReader {
    /// `None` once it has finished or failed.
    reader: Option<push::BodyReader>,
    copy: Vec<u8>,
}

#[pymethods]
impl BodyReader {
    #[new]
    fn new(options: &Options, size_hint: Option<usize>) -> Self {
        Self { reader: Some(push::BodyReader::new(options.0.clone(), size_hint)), copy: Vec::new() }
    }

    /// Returns the documents that `piece` completes.
    fn feed<'py>(&mut self, piece: &Any<'py>) -> Result<Bound<'py, PyList>> {
        let (py, mut done) = (piece.py(), Vec::new());
        let mut reader = self.take()?;
        if let Ok(bytes) = piece.cast_exact::<PyBytes>().map(|bytes| bytes.as_bytes()) {
            detach_if_large(py, bytes.len(), || reader.feed(bytes, &mut done))?;
        } else {
            let (buffer, copy) = (Buffer::new(piece, "piece")?, &mut self.copy);
            detach_if_large(py, buffer.size(), || feed_buffer(&mut reader, &buffer, copy, &mut done))?;
        }
        self.reader = Some(reader);
        documents(py, done)
    }

    fn finish<'py>(&mut self, py: Python<'py>) -> Result<Bound<'py, PyList>> {
        let mut done = Vec::new();
        self.take()?.finish(&mut done)?;
        documents(py, done)
    }
}

impl BodyReader {
    fn take(&mut self) -> core::Result<push::BodyReader> {
        self.reader.take().ok_or_else(|| error!(Usage, "this reader has finished or failed"))
    }
}

fn feed_buffer(
    reader: &mut push::BodyReader,
    buffer: &Buffer,
    copy: &mut Vec<u8>,
    done: &mut Vec<Item>,
) -> core::Result<()> {
    if let Some(bytes) = buffer.stable() {
        return reader.feed(bytes, done);
    }
    copy.try_reserve_exact(COPIED - copy.len())?;
    copy.resize(COPIED, 0);
    for offset in (0..buffer.size()).step_by(COPIED) {
        let copy = &mut copy[..COPIED.min(buffer.size() - offset)];
        buffer.copy_to(offset, copy);
        reader.feed(copy, done)?;
    }
    Ok(())
}

fn documents(py: Python<'_>, done: Vec<Item>) -> Result<Bound<'_, PyList>> {
    let list = PyList::empty(py);
    for item in done {
        let (event, document) = match item {
            Item::Body(document) => (None, document),
            Item::Event(name, document) => (Some(String::from_utf8_lossy(&name).into_owned()), document),
        };
        list.append(Document::arrived(py, document, event)?)?;
    }
    Ok(list)
}
