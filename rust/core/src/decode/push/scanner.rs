//! Follows the nesting of arriving JSON just far enough to tell which strings are routing text.
//!
//! It checks only the limits on depth and size. The rest of the JSON is kept, and the real parser validates it at
//! the end.

use std::sync::Arc;

use memchr::{memchr_iter, memchr2};

use super::Context;
use super::nesting::Nesting;
use super::streaming::StreamingDecoder;
use crate::model::fallible::{try_extend, try_push};
use crate::wire::declared::DeclaredShape;
use crate::wire::json::{MAX_DEPTH, Place, find_special, too_deep, unescape};
use crate::{LARGE_WORK, Memory, Options, Result, fail};

/// JSON in which each routing string holds its index in `texts`, in place of its text.
#[derive(Default)]
pub struct Document {
    pub json: Vec<u8>,
    texts: Vec<Arc<dyn Memory>>,
    /// For each routing string, the offset of its end in `json`, and in the JSON as it was sent.
    anchors: Vec<(usize, usize)>,
}

impl Document {
    /// The routing text that a placeholder in `json` replaces.
    pub fn text(&self, placeholder: &[u8]) -> Option<&Arc<dyn Memory>> {
        let digits = placeholder.split(|&byte| byte == b' ').next()?;
        self.texts.get(str::from_utf8(digits).ok()?.parse::<usize>().ok()?)
    }

    /// Maps an offset in `json` to the JSON as it was sent, for error messages.
    pub fn original_offset(&self, offset: usize) -> usize {
        let anchor = self.anchors.iter().rfind(|&&(here, _)| here <= offset);
        anchor.map_or(offset, |&(here, original)| offset - here + original)
    }
}

/// Nested lists are buffered as text even past `max_seq_len`. Those rows may exceed `max_bytes` by this much.
const UNWANTED_LIST_BYTES: u64 = 8 << 20;

/// An open object or list that may hold routing text.
struct Frame {
    place: Place,
    is_object: bool,
    /// The offset of its opening bracket.
    start: usize,
}

#[derive(Default)]
enum State {
    #[default]
    Between,
    String {
        start: usize,
        after_backslash: bool,
    },
    /// Within a list or object that can hold no routing text. If it is routing as nested lists, its commas are
    /// counted, to enforce `max_bytes`.
    Skipping {
        nesting: Nesting,
        commas: Option<u64>,
    },
    Text {
        decoder: Box<StreamingDecoder>,
        /// The escape that is being read, from its backslash on.
        escape: Vec<u8>,
    },
}

#[derive(Default)]
pub struct Scanner {
    document: Document,
    frames: Vec<Frame>,
    state: State,
    /// Within an object, the place of the current member. `None` until its key has been read.
    member: Option<Place>,
    /// Bytes taken so far.
    offset: usize,
}

impl Scanner {
    pub fn feed(&mut self, mut piece: &[u8], context: &mut Context) -> Result<()> {
        while !piece.is_empty() {
            let taken = match self.state {
                State::Between => self.between(piece, context)?,
                State::String { .. } => self.string(piece)?,
                State::Skipping { .. } => self.skip(piece, context)?,
                State::Text { .. } => self.text(piece, context)?,
            };
            self.offset += taken;
            piece = &piece[taken..];
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Document> {
        if matches!(self.state, State::Text { .. }) {
            try_push(&mut self.document.anchors, (self.document.json.len(), self.offset))?;
        }
        Ok(self.document)
    }

    /// The place of a value that begins now.
    fn place(&self) -> Place {
        match self.frames.last() {
            None => Place::Container,
            Some(frame) if frame.is_object => self.member.unwrap_or(Place::Skipped),
            Some(frame) => frame.place.item(),
        }
    }

    /// Consumes up to and including the next quote, bracket or comma between members. Returns how many bytes that was.
    fn between(&mut self, piece: &[u8], context: &Context) -> Result<usize> {
        let in_object = self.frames.last().is_some_and(|frame| frame.is_object);
        let end = piece.iter().position(|byte| b"\"{}[]".contains(byte) || (in_object && *byte == b','));
        let span = &piece[..end.map_or(piece.len(), |end| end + 1)];
        try_extend(&mut self.document.json, span)?;
        let Some(mark) = end.map(|end| piece[end]) else { return Ok(span.len()) };
        let (place, start) = (self.place(), self.document.json.len() - 1);
        match mark {
            b'"' if place.holds_text() => self.begin_text(place, context)?,
            b'"' => self.state = State::String { start: start + 1, after_backslash: false },
            b'{' | b'[' if self.frames.len() == MAX_DEPTH => return Err(too_deep()),
            b'{' | b'[' if place == Place::Container || (mark, place) == (b'{', Place::Payload) => {
                self.frames.push(Frame { place, is_object: mark == b'{', start });
                self.member = None;
            }
            b'{' | b'[' => {
                let nesting = Nesting::new(MAX_DEPTH - self.frames.len());
                self.state = State::Skipping { nesting, commas: (place == Place::Payload).then_some(0) };
            }
            b',' => self.member = None,
            _ => _ = self.frames.pop(),
        }
        Ok(span.len())
    }

    fn skip(&mut self, piece: &[u8], Context { options, .. }: &Context) -> Result<usize> {
        let State::Skipping { nesting, commas } = &mut self.state else { unreachable!("the caller matched it") };
        let end = nesting.follow(piece)?;
        let span = &piece[..end.unwrap_or(piece.len())];
        if let Some(commas) = commas {
            *commas += memchr_iter(b',', span).count() as u64;
            limit_lists(*commas, nesting.items, options)?;
        }
        try_extend(&mut self.document.json, span)?;
        if end.is_some() {
            self.state = State::Between;
        }
        Ok(span.len())
    }

    fn string(&mut self, piece: &[u8]) -> Result<usize> {
        let State::String { start, after_backslash } = &mut self.state else { unreachable!("the caller matched it") };
        let skipped = usize::from(std::mem::take(after_backslash));
        let end = memchr2(b'"', b'\\', &piece[skipped..]).map(|end| skipped + end);
        let (json, taken) = (&mut self.document.json, end.map_or(piece.len(), |end| end + 1));
        try_extend(json, &piece[..taken])?;
        match end.map(|end| piece[end]) {
            Some(b'"') => {
                if let Some(frame) = self.frames.last().filter(|frame| frame.is_object && self.member.is_none()) {
                    let key = unescape(json, *start..json.len() - 1);
                    self.member = Some(key.map_or(Place::Skipped, |key| frame.place.member(key.as_bytes())));
                }
                self.state = State::Between;
            }
            Some(_) => *after_backslash = true,
            None => {}
        }
        Ok(taken)
    }

    fn begin_text(&mut self, place: Place, context: &Context) -> Result<()> {
        let Document { json, texts, .. } = &mut self.document;
        let object = self.frames.last().filter(|_| place == Place::Data);
        let decoder =
            StreamingDecoder::new(object.map(|frame| DeclaredShape::from_object(&json[frame.start..])), context.left);
        self.state = State::Text { decoder: Box::new(decoder), escape: Vec::new() };
        try_extend(json, format!("{} ", texts.len()).as_bytes())
    }

    fn text(&mut self, piece: &[u8], context: &mut Context) -> Result<usize> {
        let State::Text { decoder, escape } = &mut self.state else { unreachable!("the caller matched it") };
        let Document { json, texts, anchors } = &mut self.document;
        if !escape.is_empty() {
            escape.push(piece[0]);
            if escape[1] != b'u' || escape.len() == 6 || !piece[0].is_ascii_alphanumeric() {
                match unescaped(escape) {
                    Some(char) => decoder.push(&[char], context)?,
                    None => {
                        // No routing text has this escape. Keep it in the JSON, so that the parser validates it.
                        try_extend(json, escape)?;
                        decoder.push(b"?", context)?;
                    }
                }
                escape.clear();
            }
            return Ok(1);
        }
        // A large piece may go on far past the text, so it is searched first, with threads.
        let decoded = if piece.len() <= LARGE_WORK { decoder.push_unsearched(piece, &context.options)? } else { 0 };
        let end = find_special(&piece[decoded..], context.options.threads).map(|end| decoded + end);
        decoder.push(&piece[decoded..end.unwrap_or(piece.len())], context)?;
        let Some(end) = end else { return Ok(piece.len()) };
        if piece[end] == b'\\' {
            escape.push(b'\\');
        } else if let State::Text { decoder, .. } = std::mem::take(&mut self.state) {
            try_push(texts, Arc::new(decoder.finish(&mut context.earlier)?))?;
            try_push(anchors, (json.len(), self.offset + end))?;
            try_push(json, b'"')?;
        }
        Ok(end + 1)
    }
}

/// Enforces `max_bytes` on nested lists, which stay text until the end. So far they have `ids` ids, counted by their
/// commas, and `rows` complete rows.
fn limit_lists(ids: u64, rows: usize, options: &Options) -> Result<()> {
    let (bytes, max_bytes) = (ids * options.dtype.width() as u64, options.max_bytes);
    let in_window = match options.max_seq_len {
        Some(window) if window <= rows => bytes / (rows as u64 + 1) * window as u64,
        _ => bytes,
    };
    if in_window > max_bytes || bytes.saturating_sub(UNWANTED_LIST_BYTES) > max_bytes {
        fail!(
            Limit { field: "max_bytes", expected: max_bytes, got: bytes },
            "the routing so far takes {bytes} bytes, above max_bytes={max_bytes}"
        );
    }
    Ok(())
}

/// The ASCII character that an escape stands for.
fn unescaped(escape: &[u8]) -> Option<u8> {
    match *escape {
        [_, char @ (b'/' | b'"' | b'\\')] => Some(char),
        [_, b'n'] => Some(b'\n'),
        [_, b'r'] => Some(b'\r'),
        [_, b't'] => Some(b'\t'),
        [_, b'u', b'0', b'0', high, low] => {
            let (high, low) = (char::from(high).to_digit(8)?, char::from(low).to_digit(16)?);
            Some((high << 4 | low) as u8)
        }
        _ => None,
    }
}
