mod groups;
#[expect(dead_code, reason = "the other tests use the rest")]
mod random;

#[test]
fn a_group_reads_as_its_choices_do_alone() {
    let mut random = random::Random(0);
    let shared: usize = (0..600).map(|_| groups::assert_group_reads_as_its_choices(&mut |end| random.below(end))).sum();
    assert!(shared > 1000, "only {shared} parts were shared");
}
