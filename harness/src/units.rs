//! Sizes, counts and times, for people.

use bytesize::ByteSize;

/// In seconds.
pub(crate) const HOUR: f64 = 3600.0;

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// With a sign, unless it is zero.
pub fn change(bytes: i64) -> String {
    format!("{}{}", ["-", "", "+"][(bytes.signum() + 1) as usize], size(bytes.unsigned_abs()))
}

pub fn known(bytes: Option<u64>) -> String {
    bytes.map_or("unknown".into(), size)
}

/// 12,345.
pub fn number(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

/// "1 step", "2,000 steps".
pub fn count(value: u64, noun: &str) -> String {
    let ending = if value == 1 {
        ""
    } else if noun.ends_with('s') {
        "es"
    } else {
        "s"
    };
    format!("{} {noun}{ending}", number(value))
}

/// In the largest unit of which there are at least two.
pub fn rough_time(seconds: u64) -> String {
    let units = [(365 * 86_400, "year"), (86_400, "day"), (3600, "hour"), (60, "minute")];
    let (length, name) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "second"));
    count(seconds / length, name)
}
