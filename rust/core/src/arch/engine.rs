//! The fastest engine that the base64 crate has for this processor.

use base64::engine::general_purpose::PAD;
use base64::{DecodeSliceError, Engine};

// One per thread, because a fork could inherit the lock of a lazy static.
thread_local! {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    static ENGINE: base64::engine::Simd = base64::engine::Simd::standard(PAD);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    static ENGINE: base64::engine::GeneralPurpose = base64::engine::GeneralPurpose::new(&base64::alphabet::STANDARD, PAD);
}

/// `text` must have exactly the room that `bytes` need.
pub fn encode_base64(bytes: &[u8], text: &mut [u8]) {
    ENGINE.with(|engine| engine.encode_slice(bytes, text)).expect("the caller sized the text");
}

/// Returns the number of bytes written.
pub fn decode_base64(text: &[u8], out: &mut [u8]) -> Result<usize, DecodeSliceError> {
    ENGINE.with(|engine| engine.decode_slice(text, out))
}
