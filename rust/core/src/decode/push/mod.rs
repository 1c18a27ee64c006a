//! Reads a reply in pieces, cut at any byte, and decodes its routing text as it arrives.
//!
//! Each JSON document comes out as a [`Document`]: its text with the routing strings cut out, and one
//! [`Memory`](crate::Memory) for each of those. That memory holds decoded ids, but can be read as if it were the
//! text. So a document goes through the same parser and the same checks as a whole body, and gets the same errors.

mod conversion;
mod events;
mod id_buffer;
mod nesting;
mod scanner;
mod streaming;

use events::Events;
pub use scanner::Document;
use scanner::Scanner;

use super::prefix::EarlierChoices;
use crate::model::fallible::try_extend;
use crate::{Options, Result};

const BOM: &[u8] = "\u{feff}".as_bytes();

/// A document that has arrived in full.
pub enum Item {
    /// The whole body: JSON, or something that is neither JSON nor a stream.
    Body(Document),
    /// A server-sent event, with its name if it has one.
    Event(Vec<u8>, Document),
}

/// What the decoders of one body share.
struct Context {
    options: Options,
    /// The bytes still to come, going by the caller's `size_hint`. It only sizes allocations.
    left: Option<usize>,
    earlier: EarlierChoices,
}

enum Framing {
    /// Only white space, or a byte order mark, has arrived so far.
    Unknown(Vec<u8>),
    Json(Scanner),
    Events(Events),
}

pub struct BodyReader {
    context: Context,
    framing: Framing,
}

impl BodyReader {
    /// The body must be UTF-8.
    pub fn new(options: Options, size_hint: Option<usize>) -> Self {
        Self {
            context: Context { options, left: size_hint, earlier: EarlierChoices::default() },
            framing: Framing::Unknown(Vec::new()),
        }
    }

    /// After an error, the reader is of no further use.
    pub fn feed(&mut self, piece: &[u8], done: &mut Vec<Item>) -> Result<()> {
        match &mut self.framing {
            Framing::Json(scanner) => scanner.feed(piece, &mut self.context)?,
            Framing::Events(events) => events.feed(piece, &mut self.context, done)?,
            Framing::Unknown(lead) => {
                let start = piece.iter().position(|byte| !byte.is_ascii_whitespace() && !BOM.contains(byte));
                try_extend(lead, &piece[..start.unwrap_or(piece.len())])?;
                let Some(start) = start else { return Ok(()) };
                let lead = std::mem::take(lead);
                self.framing = match piece[start] {
                    b'{' | b'[' => Framing::Json(Scanner::default()),
                    _ => Framing::Events(Events::default()),
                };
                self.feed(lead.strip_prefix(BOM).unwrap_or(&lead), done)?;
                return self.feed(&piece[start..], done);
            }
        }
        self.context.left = self.context.left.and_then(|left| left.checked_sub(piece.len()));
        Ok(())
    }

    pub fn finish(mut self, done: &mut Vec<Item>) -> Result<()> {
        match self.framing {
            Framing::Unknown(_) => done.push(Item::Body(Document::default())),
            Framing::Json(scanner) => done.push(Item::Body(scanner.finish()?)),
            Framing::Events(events) => events.finish(&mut self.context, done)?,
        }
        Ok(())
    }
}
