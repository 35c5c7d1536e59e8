//! `harness watch --accept`.

use crate::containers::watch;
use crate::support::Run;

#[test]
fn a_finding_is_accepted_by_its_holder_or_its_line_and_one_beside_it_is_not() {
    let one = watch("--accept other_log", "two").json(1);
    assert_eq!([&one["findings"][0]["accepted"], &one["findings"][1]["accepted"]], [false, true]);
    assert_eq!(watch("--accept other_log --accept `log`", "two").json(0)["verdict"], "clean");
    assert_eq!(watch("--accept step*containers.py", "two").json(0)["verdict"], "clean");
}
