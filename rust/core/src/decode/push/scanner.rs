//! Follows the nesting of arriving JSON just far enough to tell which strings are routing text.
//!
//! It judges nothing but the limits. The rest of the JSON is kept, for the real parser to judge at the end.

use std::sync::Arc;

use memchr::memchr2;

use super::Context;
use super::intake::Intake;
use crate::model::fallible::{try_extend, try_push};
use crate::wire::json::{MAX_DEPTH, Place, stop, too_deep, unescape};
use crate::wire::stated::Stated;
use crate::{LARGE_WORK, Memory, Result, fail};

/// JSON in which each routing string holds its index in `texts`, in place of its text.
#[derive(Default)]
pub struct Document {
    pub json: Vec<u8>,
    texts: Vec<Arc<dyn Memory>>,
    /// After each routing string: an offset in `json`, and the same place in the JSON as it came.
    anchors: Vec<(usize, usize)>,
}

impl Document {
    /// The text that the contents of a routing string in `json` stand for.
    pub fn text(&self, placeholder: &[u8]) -> Option<&Arc<dyn Memory>> {
        let digits = placeholder.split(|&byte| byte == b' ').next()?;
        self.texts.get(str::from_utf8(digits).ok()?.parse::<usize>().ok()?)
    }

    /// Where a byte of `json` was as it came, for an error to name.
    pub fn original_offset(&self, offset: usize) -> usize {
        let anchor = self.anchors.iter().rfind(|&&(here, _)| here <= offset);
        anchor.map_or(offset, |&(here, original)| offset - here + original)
    }
}

/// An open object or list.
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
    Text {
        intake: Box<Intake>,
        /// The escape that is being read, from its backslash on.
        escape: Vec<u8>,
    },
}

#[derive(Default)]
pub struct Scanner {
    document: Document,
    frames: Vec<Frame>,
    state: State,
    /// In an object: the place that its latest key leads to. `None` while a key is due.
    member: Option<Place>,
    /// Set within routing that comes as nested lists: their depth, and their commas so far.
    lists: Option<(usize, u64)>,
    /// Bytes taken so far.
    offset: usize,
}

impl Scanner {
    pub fn feed(&mut self, mut piece: &[u8], context: &Context) -> Result<()> {
        while !piece.is_empty() {
            let taken = match self.state {
                State::Between => self.between(piece, context)?,
                State::String { .. } => self.string(piece)?,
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
            None => Place::Holder,
            Some(frame) if frame.is_object => self.member.unwrap_or(Place::Elsewhere),
            Some(frame) => frame.place.item(),
        }
    }

    /// Takes bytes up to and with the next one that changes the place.
    fn between(&mut self, piece: &[u8], context: &Context) -> Result<usize> {
        let in_object = self.frames.last().is_some_and(|frame| frame.is_object);
        let end =
            if in_object { piece.iter().position(|&byte| is_mark(byte) || byte == b',') } else { next_mark(piece) };
        let span = &piece[..end.map_or(piece.len(), |end| end + 1)];
        self.limit_lists(span, context)?;
        try_extend(&mut self.document.json, span)?;
        let Some(mark) = end.map(|end| piece[end]) else { return Ok(span.len()) };
        let (place, start) = (self.place(), self.document.json.len() - 1);
        match mark {
            b'"' if place.holds_text() => self.begin_text(place, context)?,
            b'"' => self.state = State::String { start: start + 1, after_backslash: false },
            b'{' | b'[' if self.frames.len() == MAX_DEPTH => return Err(too_deep()),
            b'{' | b'[' => {
                if (mark, place) == (b'[', Place::Payload) {
                    self.lists = Some((self.frames.len(), 0));
                }
                self.frames.push(Frame { place, is_object: mark == b'{', start });
                self.member = None;
            }
            b',' => self.member = None,
            _ => {
                self.frames.pop();
                self.lists.take_if(|&mut (depth, _)| depth == self.frames.len());
            }
        }
        Ok(span.len())
    }

    /// Nested lists stay text until the end. Each comma in them is one more id.
    fn limit_lists(&mut self, span: &[u8], Context { options, .. }: &Context) -> Result<()> {
        let Some((_, ids)) = self.lists.as_mut().filter(|_| options.max_seq_len.is_none()) else { return Ok(()) };
        *ids += span.iter().filter(|&&byte| byte == b',').count() as u64;
        let (bytes, max_bytes) = (*ids * options.dtype.width() as u64, options.max_bytes);
        if bytes > max_bytes {
            fail!(
                Limit { field: "max_bytes", expected: max_bytes, got: bytes },
                "the routing so far takes {bytes} bytes, above max_bytes={max_bytes}"
            );
        }
        Ok(())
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
                    let key = unescape(json, &json[*start..json.len() - 1]);
                    self.member = Some(key.map_or(Place::Elsewhere, |key| frame.place.member(&key)));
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
        let intake = Intake::new(object.map(|frame| Stated::by_object(&json[frame.start..])), context.left);
        self.state = State::Text { intake: Box::new(intake), escape: Vec::new() };
        try_extend(json, format!("{} ", texts.len()).as_bytes())
    }

    fn text(&mut self, piece: &[u8], Context { options, .. }: &Context) -> Result<usize> {
        let State::Text { intake, escape } = &mut self.state else { unreachable!("the caller matched it") };
        let Document { json, texts, anchors } = &mut self.document;
        if !escape.is_empty() {
            escape.push(piece[0]);
            if escape[1] != b'u' || escape.len() == 6 || !piece[0].is_ascii_alphanumeric() {
                match unescaped(escape) {
                    Some(char) => intake.push(&[char], options)?,
                    None => {
                        // This is no part of routing text. The parser will say whether it is even JSON.
                        try_extend(json, escape)?;
                        intake.push(b"?", options)?;
                    }
                }
                escape.clear();
            }
            return Ok(1);
        }
        // A larger piece may go on far past the text, and has threads to search it.
        let decoded = if piece.len() <= LARGE_WORK { intake.push_unsearched(piece, options)? } else { 0 };
        let end = stop(&piece[decoded..], options.threads).map(|end| decoded + end);
        intake.push(&piece[decoded..end.unwrap_or(piece.len())], options)?;
        let Some(end) = end else { return Ok(piece.len()) };
        if piece[end] == b'\\' {
            escape.push(b'\\');
        } else if let State::Text { intake, .. } = std::mem::take(&mut self.state) {
            try_push(texts, Arc::new(intake.finish()?))?;
            try_push(anchors, (json.len(), self.offset + end))?;
            try_push(json, b'"')?;
        }
        Ok(end + 1)
    }
}

fn is_mark(byte: u8) -> bool {
    // Setting one bit turns square brackets into braces.
    (byte == b'"') | (byte | 0x20 == b'{') | (byte | 0x20 == b'}')
}

/// Looks at a vector's worth of bytes at a time, because lists of token ids are long.
fn next_mark(piece: &[u8]) -> Option<usize> {
    let plain = |chunk: &&[u8; 32]| !chunk.iter().fold(false, |found, &byte| found | is_mark(byte));
    let skipped = 32 * piece.as_chunks().0.iter().take_while(plain).count();
    piece[skipped..].iter().position(|&byte| is_mark(byte)).map(|offset| skipped + offset)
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
