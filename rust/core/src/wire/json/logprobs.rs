//! Parses a list of logprobs straight into arrays.

use jiter::{Jiter, Peek};

use super::compact::{COMPACT_DEPTH, CompactJson, Entry};
use super::cursor::Cursor;
use super::places::PER_TOKEN_PAYLOAD;
use super::{MAX_DEPTH, ParseError};
use crate::model::fallible::try_push;

const NO_VALUE: Entry = Entry { logprob: f32::NAN, token_id: None };
/// Stands for the token id of an entry that names none.
pub const UNNAMED: i32 = -1;

#[derive(Debug, Default)]
pub struct Logprobs {
    pub values: Vec<f32>,
    /// The token that each entry names, or [`UNNAMED`].
    pub token_ids: Vec<i32>,
    /// Whether an entry holds routing, as Fireworks sends it.
    pub has_routing: bool,
}

impl Logprobs {
    /// Reads the list at the cursor, which lies within `depth` lists and objects.
    pub(super) fn read(cursor: &mut Cursor<'_>, depth: usize) -> Result<Self, ParseError> {
        let mut logprobs = Self::default();
        let mut next = cursor.open_list(depth)?;
        while let Some(peek) = next {
            if depth + COMPACT_DEPTH >= MAX_DEPTH || !logprobs.read_compact_items(cursor)? {
                let entry = logprobs.read_item(cursor, peek, depth + 1)?;
                logprobs.push(entry)?;
            }
            next = cursor.step(Jiter::array_step)?;
        }
        Ok(logprobs)
    }

    #[inline(always)]
    fn push(&mut self, entry: Entry) -> crate::Result<()> {
        try_push(&mut self.values, entry.logprob)?;
        try_push(&mut self.token_ids, entry.token_id.unwrap_or(UNNAMED))
    }

    /// Reads items with the fast path until it meets one that it does not know. Returns whether it read any.
    fn read_compact_items(&mut self, cursor: &mut Cursor<'_>) -> crate::Result<bool> {
        let start = cursor.rest();
        let (mut compact, mut after_item) = (CompactJson(start), start);
        // An item counts only once the comma or bracket after it shows that all of it was read.
        while let Some(entry) = compact.logprob_item()
            && let [b',' | b']', ..] = compact.0
        {
            self.push(entry)?;
            after_item = compact.0;
            if !compact.take(b",") {
                break;
            }
        }
        cursor.seek_to(after_item);
        Ok(after_item.len() < start.len())
    }

    /// Reads one item with jiter, whatever its spacing and the order of its keys.
    fn read_item(&mut self, cursor: &mut Cursor<'_>, peek: Peek, depth: usize) -> Result<Entry, ParseError> {
        let mut entry = NO_VALUE;
        match peek {
            Peek::Object => {
                let (mut next, mut in_text) = (cursor.open_object(depth)?, None);
                while let Some(key) = next {
                    let peek = cursor.step(Jiter::peek)?;
                    match &*cursor.key(key)? {
                        b"logprob" => entry.logprob = logprob(cursor, peek, depth + 1)?,
                        b"token_id" => entry.token_id = token_id(cursor, peek, depth + 1)?,
                        b"token" => in_text = id_in_token(cursor, peek, depth + 1)?,
                        key => {
                            self.has_routing |= key == PER_TOKEN_PAYLOAD.as_bytes() && peek != Peek::Null;
                            cursor.skip(peek, depth + 1)?;
                        }
                    }
                    next = cursor.next_key()?;
                }
                entry.token_id = entry.token_id.or(in_text);
            }
            Peek::Array => {
                let (mut next, mut position) = (cursor.open_list(depth)?, 0);
                while let Some(peek) = next {
                    match position {
                        0 => entry.logprob = logprob(cursor, peek, depth + 1)?,
                        1 => entry.token_id = token_id(cursor, peek, depth + 1)?,
                        _ => cursor.skip(peek, depth + 1)?,
                    }
                    (next, position) = (cursor.step(Jiter::array_step)?, position + 1);
                }
            }
            _ => entry.logprob = logprob(cursor, peek, depth)?,
        }
        Ok(entry)
    }
}

fn logprob(cursor: &mut Cursor<'_>, peek: Peek, depth: usize) -> Result<f32, ParseError> {
    Ok(text_of_value(cursor, peek, depth)?.and_then(|text| text.parse::<f64>().ok()).map_or(f32::NAN, |x| x as f32))
}

fn token_id(cursor: &mut Cursor<'_>, peek: Peek, depth: usize) -> Result<Option<i32>, ParseError> {
    Ok(text_of_value(cursor, peek, depth)?.and_then(|text| text.parse().ok()))
}

fn text_of_value<'a>(cursor: &mut Cursor<'a>, peek: Peek, depth: usize) -> Result<Option<&'a str>, ParseError> {
    let start = cursor.offset();
    cursor.skip(peek, depth)?;
    Ok(str::from_utf8(&cursor.body[start..cursor.offset()]).ok())
}

/// vLLM writes "token_id:7" in place of a token's text, if it is asked to.
fn id_in_token(cursor: &mut Cursor<'_>, peek: Peek, depth: usize) -> Result<Option<i32>, ParseError> {
    if peek != Peek::String {
        return cursor.skip(peek, depth).map(|()| None);
    }
    let contents = cursor.string()?;
    let token = cursor.key(contents)?;
    let digits = token.strip_prefix(b"token_id:").filter(|digits| digits.iter().all(u8::is_ascii_digit));
    Ok(digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()))
}
