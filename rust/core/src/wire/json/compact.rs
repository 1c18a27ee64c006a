//! A fast path for JSON as servers write it: without spaces, and with a logprob entry's keys in a known order.
//!
//! A general parser branches on every digit or letter, and spends most of its time on mispredictions. These loops
//! check many bytes at once instead. They return `None` for anything unusual, valid or not. The caller then gives
//! the same text to jiter, which words any error. Whether the bytes are UTF-8 is checked elsewhere.

use super::lanes::{Lanes, first};

/// The deepest nesting that the fast path follows. The caller must be at least this far from `MAX_DEPTH`.
pub const COMPACT_DEPTH: usize = 8;

/// One item of a list of logprobs.
#[derive(Clone, Copy)]
pub struct Entry {
    /// NaN where the server sent no number.
    pub logprob: f32,
    pub token_id: Option<i32>,
}

/// The text that is still to be read.
#[derive(Clone, Copy)]
pub struct CompactJson<'a>(pub &'a [u8]);

impl CompactJson<'_> {
    /// Takes `literal` if it comes next.
    #[inline(always)]
    pub fn take<const N: usize>(&mut self, literal: &[u8; N]) -> bool {
        match self.0.split_first_chunk() {
            Some((head, rest)) if head == literal => self.0 = rest,
            _ => return false,
        }
        true
    }

    #[inline(always)]
    fn expect<const N: usize>(&mut self, literal: &[u8; N]) -> Option<()> {
        self.take(literal).then_some(())
    }

    #[inline(always)]
    fn advance(&mut self, bytes: u32) -> Option<()> {
        self.0 = self.0.get(bytes as usize..)?;
        Some(())
    }

    /// One item of a list of logprobs: a chat entry, SGLang's `[logprob, id, text]`, or a plain number.
    #[inline(always)]
    pub fn logprob_item(&mut self) -> Option<Entry> {
        match self.0.first()? {
            b'{' => {
                let entry = self.entry_head()?;
                if !self.take(br#","top_logprobs":[]}"#) {
                    *self = self.entry_tail()?;
                }
                Some(entry)
            }
            b'[' => {
                self.advance(1)?;
                let logprob = self.float()?;
                self.expect(b",")?;
                let token_id = Some(self.integer()?);
                if !self.take(b",null]") {
                    self.expect(br#",""#)?;
                    self.rest_of_string()?;
                    self.expect(b"]")?;
                }
                Some(Entry { logprob, token_id })
            }
            _ => Some(Entry { logprob: self.float()?, token_id: None }),
        }
    }

    /// Reads an entry up to its `top_logprobs`. SGLang writes `bytes` before `logprob`, and vLLM after it.
    #[inline(always)]
    fn entry_head(&mut self) -> Option<Entry> {
        let mut token_id = None;
        if !self.take(br#"{"token":""#) {
            self.expect(br#"{"token_id":"#)?;
            token_id = Some(self.integer()?);
        } else if self.take(b"token_id:") {
            token_id = Some(self.integer()?);
            self.expect(b"\"")?;
        } else {
            self.rest_of_string()?;
        }
        self.optional_bytes()?;
        self.expect(br#","logprob":"#)?;
        let logprob = self.float()?;
        self.optional_bytes()?;
        if self.take(br#","rank":"#) {
            self.integer()?;
        }
        Some(Entry { logprob, token_id })
    }

    #[inline(never)]
    fn entry_tail(mut self) -> Option<Self> {
        if self.take(br#","top_logprobs":["#) {
            loop {
                self.entry_head()?;
                if self.take(b"}]") {
                    break;
                }
                self.expect(b"},")?;
            }
        } else {
            self.take(br#","top_logprobs":null"#);
        }
        self.expect(b"}").map(|()| self)
    }

    #[inline(always)]
    fn optional_bytes(&mut self) -> Option<()> {
        if !self.take(br#","bytes":["#) {
            self.take(br#","bytes":null"#);
            return Some(());
        }
        if self.take(b"]") {
            return Some(());
        }
        while !self.integer_run::<3>()?.is_last {}
        Some(())
    }

    /// Reads a list of token ids, from after its opening bracket. `out` needs one more slot than the list has commas.
    pub fn token_ids(&mut self, out: &mut [i32]) -> Option<usize> {
        let mut count = 0;
        loop {
            let text = self.0;
            let IntegerRun { mut ends, is_last } = self.integer_run::<4>()?;
            let (mut start, mut longest) = (0, 0);
            while ends != 0 {
                let end = ends.trailing_zeros();
                *out.get_mut(count)? = leading_digits(word_at(text, start as usize), end - start) as i32;
                longest = longest.max(end - start);
                (count, start, ends) = (count + 1, end + 1, ends & (ends - 1));
            }
            if longest > 8 {
                return None;
            }
            if is_last {
                return Some(count);
            }
        }
    }

    /// Steps over the numbers of a list such as `7,80,9]` that end within the next `16 * LANES` bytes.
    #[inline(always)]
    fn integer_run<const LANES: usize>(&mut self) -> Option<IntegerRun> {
        let lanes = Lanes::<LANES>::of(self.0);
        let (digits, commas, zeros) = (lanes.digits(), lanes.equal_to(b','), lanes.equal_to(b'0'));
        let stop = (digits | commas).trailing_ones();
        let is_last = (stop as usize) < Lanes::<LANES>::BYTES;
        if is_last && self.0.get(stop as usize) != Some(&b']') {
            return None;
        }
        let end = if is_last { stop } else { commas.checked_ilog2()? };
        let ends = commas & first(end) | 1 << end;
        let starts = (commas & first(end)) << 1 | 1;
        // Each number begins with a digit, and no other digit follows a leading zero.
        if starts & (!digits | zeros & digits >> 1) != 0 {
            return None;
        }
        self.advance(end + 1)?;
        Some(IntegerRun { ends, is_last })
    }

    /// Reads up to 7 digits. A longer number fails in the caller, which finds a digit where it expects a delimiter.
    #[inline(always)]
    fn integer(&mut self) -> Option<i32> {
        let word = word_at(self.0, 0);
        let length = Lanes::<1>::of(self.0).digits().trailing_ones().min(7);
        if (length == 0) | ((length > 1) & (word as u8 == b'0')) {
            return None;
        }
        self.advance(length)?;
        Some(leading_digits(word, length) as i32)
    }

    /// A number, rounded as numpy's `float32(float(text))` rounds it.
    #[inline(always)]
    fn float(&mut self) -> Option<f32> {
        let text = self.0;
        let is_negative = self.take(b"-");
        let whole = match *self.0 {
            [digit @ b'0'..=b'9', b'.', ..] => self.advance(1).map(|()| i32::from(digit - b'0'))?,
            _ => self.integer()?,
        };
        // The value lies between `low` and `low + width`, since only the first 16 decimals are read.
        let (mut low, mut width) = (f64::from(whole), 0.0);
        if self.take(b".") {
            let length = Lanes::<2>::of(self.0).digits().trailing_ones();
            if length == 0 {
                return None;
            }
            let kept = DIGIT_MASKS[length.min(16) as usize];
            let (head, tail) = (eight_digits(word_at(self.0, 0) & kept[0]), eight_digits(word_at(self.0, 8) & kept[1]));
            low += (i64::from(head) * 100_000_000 + i64::from(tail)) as f64 * 1e-16;
            width = f64::from(u8::from(length > 16)) * 1e-16;
            self.advance(length)?;
        }
        if let [b'e' | b'E', ..] = self.0 {
            let (rest, scale) = self.exponent()?;
            (*self, low, width) = (rest, low * scale, width * scale);
        }
        // The margin covers the rounding of the arithmetic above. If both ends round alike, so does the value.
        let rounded = (low * (1.0 - 1e-14)) as f32;
        if rounded == ((low + width) * (1.0 + 1e-14)) as f32 {
            return Some(if is_negative { -rounded } else { rounded });
        }
        exact_float(&text[..text.len() - self.0.len()])
    }

    /// Takes an exponent of one or two digits, and gives its power of ten.
    #[inline(never)]
    fn exponent(mut self) -> Option<(Self, f64)> {
        self.advance(1)?;
        let is_negative = !self.take(b"+") && self.take(b"-");
        let (power, length) = match *self.0 {
            [tens @ b'0'..=b'9', ones @ b'0'..=b'9', ..] => (10 * (tens - b'0') + (ones - b'0'), 2),
            [ones @ b'0'..=b'9', ..] => (ones - b'0', 1),
            _ => return None,
        };
        self.advance(length)?;
        Some((self, 10f64.powi(if is_negative { -i32::from(power) } else { power.into() })))
    }

    /// Takes a string from after its opening quote.
    #[inline(always)]
    fn rest_of_string(&mut self) -> Option<()> {
        loop {
            let stops = Lanes::<1>::of(self.0).string_stops();
            self.advance(stops.trailing_zeros().min(16))?;
            match self.0 {
                _ if stops == 0 => {}
                [b'"', ..] => return self.advance(1),
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => self.advance(2)?,
                [b'\\', b'u', hex @ ..] if hex.first_chunk::<4>()?.iter().all(u8::is_ascii_hexdigit) => {
                    self.advance(6)?
                }
                _ => return None,
            }
        }
    }

    /// Steps over a list, an object or a string, that nests at most `depth` levels deep.
    pub fn skip(&mut self, depth: usize) -> Option<()> {
        let (&opening, rest) = self.0.split_first()?;
        self.0 = rest;
        let closing = match opening {
            b'"' => return self.rest_of_string(),
            b'[' if depth > 0 => b"]",
            b'{' if depth > 0 => b"}",
            _ => return None,
        };
        if self.take(closing) {
            return Some(());
        }
        loop {
            if opening == b'{' {
                self.expect(b"\"")?;
                self.rest_of_string()?;
                self.expect(b":")?;
            }
            match self.0.first()? {
                b'"' => self.advance(1).and_then(|()| self.rest_of_string())?,
                b'[' | b'{' => self.skip(depth - 1)?,
                b'n' => self.expect(b"null")?,
                b't' => self.expect(b"true")?,
                b'f' => self.expect(b"false")?,
                _ => self.skip_number()?,
            }
            if !self.take(b",") {
                return self.expect(closing);
            }
        }
    }

    #[inline(always)]
    fn skip_number(&mut self) -> Option<()> {
        self.take(b"-");
        self.integer()?;
        if self.take(b".") {
            let length = Lanes::<2>::of(self.0).digits().trailing_ones();
            (length > 0).then(|| self.advance(length))??;
        }
        if let [b'e' | b'E', ..] = self.0 {
            *self = self.exponent()?.0;
        }
        Some(())
    }
}

struct IntegerRun {
    /// A mask of the comma or bracket after each number.
    ends: u64,
    is_last: bool,
}

/// `DIGIT_MASKS[n]` keeps the first `n` of 16 bytes, as two 64-bit words.
const DIGIT_MASKS: [[u64; 2]; 17] = {
    let (mut masks, mut digits) = ([[u64::MAX; 2]; 17], 0);
    while digits < 16 {
        let mask = (1u128 << (8 * digits)) - 1;
        masks[digits] = [mask as u64, (mask >> 64) as u64];
        digits += 1;
    }
    masks
};

/// Eight bytes with the first one lowest, and zeros past the end of the text.
#[inline(always)]
fn word_at(text: &[u8], offset: usize) -> u64 {
    match text.get(offset..offset + 8) {
        Some(bytes) => u64::from_le_bytes(bytes.try_into().expect("eight bytes")),
        None => text.iter().skip(offset).rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// The number in the first `length` bytes of a word, for a length from 1 to 8.
#[inline(always)]
fn leading_digits(word: u64, length: u32) -> u32 {
    eight_digits(word.wrapping_shl(64u32.wrapping_sub(8 * length)))
}

/// Eight digits as a number. A zero byte counts as the digit 0. Each multiplication joins neighbours: digits to
/// pairs, pairs to fours, and fours to the whole.
#[inline(always)]
fn eight_digits(word: u64) -> u32 {
    let pairs = (word & 0x0f0f_0f0f_0f0f_0f0f).wrapping_mul(10 << 8 | 1) >> 8;
    let fours = (pairs & 0x00ff_00ff_00ff_00ff).wrapping_mul(100 << 16 | 1) >> 16;
    ((fours & 0x0000_ffff_0000_ffff).wrapping_mul(10_000 << 32 | 1) >> 32) as u32
}

#[cold]
fn exact_float(text: &[u8]) -> Option<f32> {
    Some(str::from_utf8(text).ok()?.parse::<f64>().ok()? as f32)
}
