//! The tight loops vouch only for what jiter reads the same way.

mod lists;
mod random;

use lists::{PHRASES, assert_read_as_jiter_reads, expand};
use random::Random;

#[test]
fn clean_and_damaged_lists_are_read_as_jiter_reads_them() {
    let (mut random, mut valid) = (Random(1), 0);
    for round in 0..30_000 {
        let (first, kinds) = [(0, 9), (7, 2), (0, PHRASES.len())][round % 3];
        let phrases: Vec<u8> = (0..random.below(6)).map(|_| 0xe0 + (first + random.below(kinds)) as u8).collect();
        let mut list = expand(&phrases);
        for _ in 0..random.below(3) {
            let (at, byte) = (random.below(list.len()), random.pick(b"00159,,..-+eE\"\\[]{}: \n\0\xffu"));
            list.splice(at..at + random.below(2), [byte]);
        }
        valid += usize::from(assert_read_as_jiter_reads(&list));
    }
    assert!((5_000..25_000).contains(&valid), "{valid}");
}

#[test]
fn numbers_of_every_length_are_rounded_exactly() {
    let mut random = Random(2);
    for _ in 0..30_000 {
        let decimals: String = (0..=random.below(34)).map(|_| char::from(random.pick(b"0000123456789"))).collect();
        let exponent = random.pick(&["", "", "", "e-05", "E+7", "e-40", "e38", "e-300"]);
        let list = format!("[-{}.{decimals}{exponent},{}]", random.pick(&[0, 0, 7, 9999]), random.below(1 << 28));
        assert!(assert_read_as_jiter_reads(list.as_bytes()), "{list}");
    }
}
