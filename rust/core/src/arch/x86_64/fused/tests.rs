//! Every kernel by itself, since the other tests reach only the fastest.
//!
//! They are ignored unless the build targets a processor with the kernel's features. `make test` targets
//! the one that it runs on.

use super::*;
use crate::arch::encode_base64;

const IDS: usize = 2 * STEP_IDS;

type Family = fn(IdType, IdType) -> Option<Kernel>;

fn kernels(family: Family) -> Vec<Kernel> {
    let pairs = IdType::ALL.iter().flat_map(|&wire| IdType::STORED.iter().map(move |&stored| (wire, stored)));
    let kernels: Vec<_> = pairs.filter_map(|(wire, stored)| family(wire, stored)).collect();
    assert!(!kernels.is_empty(), "this processor lacks the kernel");
    kernels
}

fn ids(limit: usize) -> Vec<i32> {
    (0..IDS).map(|index| ((index * index * 31 + index * 7) % limit) as i32).collect()
}

fn encode(ids: &[i32], kernel: Kernel) -> Vec<u8> {
    let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(kernel.wire.width())).collect();
    let mut text = vec![0; bytes.len() / 3 * 4];
    encode_base64(&bytes, &mut text);
    text
}

fn decode(kernel: Kernel, text: &[u8], highest: i16, bypass_cache: bool) -> Option<Vec<i32>> {
    let mut lines = [Line([0xa5; 64]); IDS / 32];
    let out = &mut bytemuck::cast_slice_mut::<_, u8>(&mut lines)[..IDS * kernel.stored.width()];
    kernel.decode(text, out, highest, bypass_cache).then(|| match kernel.stored {
        IdType::U8 => out.iter().map(|&id| id.into()).collect(),
        _ => bytemuck::cast_slice::<_, i16>(out).iter().map(|&id| id.into()).collect(),
    })
}

/// A kernel that always gave up would still decode correctly, only slowly.
fn accepts_what_the_base64_crate_wrote(kernel: Kernel) {
    let ids = ids(if [kernel.wire, kernel.stored].contains(&IdType::U8) { 251 } else { 32_003 });
    let (text, highest) = (encode(&ids, kernel), *ids.iter().max().unwrap() as i16);
    for bypass_cache in [false, true] {
        assert_eq!(decode(kernel, &text, highest, bypass_cache).as_ref(), Some(&ids));
        assert_eq!(decode(kernel, &text, highest - 1, bypass_cache), None);
    }
}

fn checks_every_byte_at_every_offset(kernel: Kernel) {
    for offset in 0..STEP_CHARS {
        let mut text = encode(&ids(251), kernel);
        for byte in 0..=u8::MAX {
            text[offset] = byte;
            let encoded_again = decode(kernel, &text, 255, false).map(|ids| encode(&ids, kernel));
            let is_base64 = byte.is_ascii_alphanumeric() || b"+/".contains(&byte);
            assert_eq!(encoded_again.as_ref(), is_base64.then_some(&text), "{byte} at {offset}");
        }
    }
}

fn checks_an_extreme_id_at_every_index(kernel: Kernel) {
    let beyond_16_bits: &[i32] = if kernel.wire == IdType::I32 { &[65_535, 65_536, i32::MIN] } else { &[] };
    for index in 0..IDS {
        for &extreme in [-1, -2, 256, 300, 32_767, 32_768].iter().chain(beyond_16_bits) {
            let mut ids = ids(251);
            ids[index] = extreme;
            let is_valid =
                kernel.stored == IdType::I16 && (extreme == 256 || (extreme == -1 && kernel.wire != IdType::U16));
            assert_eq!(decode(kernel, &encode(&ids, kernel), 299, false), is_valid.then_some(ids));
        }
    }
}

fn check_all(family: Family) {
    for kernel in kernels(family) {
        accepts_what_the_base64_crate_wrote(kernel);
        if kernel.wire == IdType::U8 {
            checks_every_byte_at_every_offset(kernel);
        } else {
            checks_an_extreme_id_at_every_index(kernel);
        }
    }
}

#[test]
#[cfg_attr(not(target_feature = "avx2"), ignore = "needs AVX2")]
fn avx2_kernels() {
    check_all(Kernel::avx2);
}

#[test]
#[cfg_attr(not(target_feature = "avx512vbmi"), ignore = "needs AVX-512 VBMI")]
fn avx512_kernels() {
    check_all(Kernel::avx512);
}

/// Alone, since the general kernel would otherwise hide that this one gives up.
#[test]
#[cfg_attr(not(target_feature = "avx2"), ignore = "needs AVX2")]
fn the_kernel_for_small_ids_checks_every_byte_at_every_offset() {
    for &stored in IdType::STORED {
        let general = Kernel { for_small_ids: None, ..Kernel::avx2(IdType::I32, stored).unwrap() };
        let decode_steps = Kernel::avx2(IdType::I32, stored).unwrap().for_small_ids.unwrap();
        let (small, clean) = (Kernel { decode_steps, ..general }, encode(&ids(251), general));
        assert_eq!(decode(small, &clean, 255, true), Some(ids(251)));
        for (offset, byte) in (0..STEP_CHARS).flat_map(|offset| (0..=u8::MAX).map(move |byte| (offset, byte))) {
            let mut text = clean.clone();
            text[offset] = byte;
            assert_eq!(decode(small, &text, 252, false), decode(general, &text, 252, false), "{byte} at {offset}");
        }
    }
}
