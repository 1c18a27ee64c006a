//! Server-sent events. Each event's data goes straight to a scanner, so no line is held whole.

use memchr::memchr2;

use super::scanner::{Document, Scanner};
use super::{BOM, Context, Item};
use crate::Result;
use crate::model::fallible::{try_extend, try_push};

/// Longer than any field or event name that means something here.
const LONGEST_NAME: usize = 64;

#[derive(Clone, Copy, Default, PartialEq)]
enum LineState {
    /// Before the colon.
    #[default]
    Field,
    /// Right after `data:`, where one space is dropped.
    DataStart,
    Data,
    EventName,
    /// A line that begins with none of the standard's field names.
    NotAField,
    Ignored,
}

#[derive(Default)]
pub struct Events {
    line: LineState,
    field: Vec<u8>,
    /// Whether the last byte was a carriage return, in which case a line feed belongs to the same line break.
    after_return: bool,
    name: Vec<u8>,
    data: Option<Scanner>,
    has_events: bool,
    /// The lines that are not fields. If no event ever comes, they are the body, such as a gateway's error page.
    other_lines: Vec<u8>,
}

impl Events {
    pub fn feed(&mut self, mut piece: &[u8], context: &mut Context, done: &mut Vec<Item>) -> Result<()> {
        while !piece.is_empty() {
            if std::mem::take(&mut self.after_return) && piece[0] == b'\n' {
                piece = &piece[1..];
            }
            let Some(end) = memchr2(b'\r', b'\n', piece) else { return self.continue_line(piece, context) };
            self.continue_line(&piece[..end], context)?;
            self.end_line(context, done)?;
            (self.after_return, piece) = (piece[end] == b'\r', &piece[end + 1..]);
        }
        Ok(())
    }

    /// Also yields the last event, which a saved stream may leave without its blank line.
    pub fn finish(mut self, context: &mut Context, done: &mut Vec<Item>) -> Result<()> {
        self.end_line(context, done)?;
        self.end_event(done)?;
        if !self.has_events {
            let mut scanner = Scanner::default();
            scanner.feed(&self.other_lines, context)?;
            try_push(done, Item::Body(scanner.finish()?))?;
        }
        Ok(())
    }

    fn continue_line(&mut self, mut text: &[u8], context: &mut Context) -> Result<()> {
        if self.line == LineState::Field {
            let room = &text[..text.len().min(LONGEST_NAME - self.field.len())];
            let colon = room.iter().position(|&byte| byte == b':');
            let taken = colon.unwrap_or(room.len());
            self.field.extend_from_slice(&text[..taken]);
            if colon.is_none() && self.field.len() < LONGEST_NAME {
                return Ok(());
            }
            self.begin_value(context)?;
            text = &text[taken + usize::from(self.line != LineState::NotAField && colon.is_some())..];
        }
        if self.line == LineState::DataStart && !text.is_empty() {
            (self.line, text) = (LineState::Data, text.strip_prefix(b" ").unwrap_or(text));
        }
        match (self.line, &mut self.data) {
            (LineState::Data, Some(scanner)) => scanner.feed(text, context),
            (LineState::EventName, _) => {
                let room = LONGEST_NAME - self.name.len();
                try_extend(&mut self.name, &text[..text.len().min(room)])
            }
            (LineState::NotAField, _) => try_extend(&mut self.other_lines, text),
            _ => Ok(()),
        }
    }

    fn field(&self) -> &[u8] {
        self.field.strip_prefix(BOM).unwrap_or(&self.field)
    }

    fn begin_value(&mut self, context: &mut Context) -> Result<()> {
        self.line = match self.field() {
            b"data" => {
                match &mut self.data {
                    Some(scanner) => scanner.feed(b"\n", context)?,
                    None => self.data = Some(Scanner::default()),
                }
                (self.has_events, self.other_lines) = (true, Vec::new());
                LineState::DataStart
            }
            b"event" => {
                self.name.clear();
                LineState::EventName
            }
            b"" | b"id" | b"retry" => LineState::Ignored,
            _ if self.has_events => LineState::Ignored,
            _ => {
                try_extend(&mut self.other_lines, &self.field)?;
                LineState::NotAField
            }
        };
        Ok(())
    }

    fn end_line(&mut self, context: &mut Context, done: &mut Vec<Item>) -> Result<()> {
        if self.line == LineState::Field {
            // Editors leave spaces on blank lines.
            if self.field().trim_ascii().is_empty() { self.end_event(done)? } else { self.begin_value(context)? }
        }
        if self.line == LineState::NotAField {
            try_push(&mut self.other_lines, b'\n')?;
        }
        self.field.clear();
        self.line = LineState::Field;
        Ok(())
    }

    fn end_event(&mut self, done: &mut Vec<Item>) -> Result<()> {
        let name = std::mem::take(&mut self.name);
        let data: Option<Document> = self.data.take().map(Scanner::finish).transpose()?;
        match data.filter(|data| !data.json.trim_ascii().is_empty()) {
            Some(data) => try_push(done, Item::Event(name.trim_ascii().to_vec(), data)),
            None => Ok(()),
        }
    }
}
