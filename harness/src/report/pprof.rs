//! The live heap in pprof's format, which is profile.proto under gzip.

use std::collections::HashMap;
use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use super::result::Report;
use crate::evidence::{Frame, Site};

/// The largest sites that a profile has.
const MOST_SITES: usize = 4096;

#[derive(Clone, Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    /// Every text is an index into these, and the first is empty.
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Clone, Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Clone, Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    location_ids: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Clone, Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Clone, Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    number: i64,
}

#[derive(Clone, Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: HashMap<String, i64>,
    functions: HashMap<[i64; 2], u64>,
    locations: HashMap<(u64, u32), u64>,
}

impl Builder {
    fn new() -> Self {
        let mut builder = Self::default();
        builder.string("");
        let types = [["inuse_objects", "count"], ["inuse_space", "bytes"], ["space", "bytes"]];
        let [objects, space, period] =
            types.map(|[name, unit]| ValueType { name: builder.string(name), unit: builder.string(unit) });
        builder.profile = Profile {
            sample_types: vec![objects, space],
            period_type: Some(period),
            period: 1,
            ..builder.profile
        };
        builder
    }

    fn string(&mut self, text: &str) -> i64 {
        *self.strings.entry(text.into()).or_insert_with(|| {
            self.profile.strings.push(text.into());
            self.profile.strings.len() as i64 - 1
        })
    }

    fn location(&mut self, frame: &Frame) -> u64 {
        let line = frame.source.as_ref().map_or(0, |(_, line)| *line);
        let key @ [name, file] = [self.string(&frame.function), self.string(frame.file())];
        let Profile { functions, locations, .. } = &mut self.profile;
        let function_id = *self.functions.entry(key).or_insert_with(|| {
            functions.push(Function { id: functions.len() as u64 + 1, name, file });
            functions.len() as u64
        });
        *self.locations.entry((function_id, line)).or_insert_with(|| {
            locations.push(Location {
                id: locations.len() as u64 + 1,
                lines: vec![Line { function_id, number: line.into() }],
            });
            locations.len() as u64
        })
    }
}

/// The blocks that were made during a look and were still there at its end. With no report there are none.
///
/// The rest of RSS is left out. Beside that, pprof would drop a slow leak as too small to show.
pub(crate) fn heap_profile(look: Option<&Report>) -> Vec<u8> {
    let mut builder = Builder::new();
    if let Some(evidence) = look.and_then(|report| report.recording.as_ref()) {
        let sites = evidence.trials.iter().flat_map(|trial| &trial.records).flat_map(|record| &record.sites);
        let mut sites =
            Vec::from_iter(sites.map(|site| (site.stack, live(site))).filter(|(_, [_, bytes])| *bytes > 0));
        sites.sort_by_key(|(_, [_, bytes])| -bytes);
        for (stack, values) in sites.into_iter().take(MOST_SITES) {
            let frames = evidence.stacks.shown(stack).into_iter().map(|frame| evidence.stacks.frame(frame));
            let location_ids = frames.map(|frame| builder.location(frame)).collect();
            builder.profile.samples.push(Sample { location_ids, values: values.into() });
        }
    }
    builder.profile.time_nanos =
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as i64);
    let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    compressed
        .write_all(&builder.profile.encode_to_vec())
        .and_then(|()| compressed.finish())
        .expect("a vector takes any write")
}

/// Its blocks, and their resident bytes.
fn live(site: &Site) -> [i64; 2] {
    let cohorts = site.cohorts.iter().filter(|cohort| cohort.died.is_none());
    let resident = cohorts.map(|cohort| [cohort.blocks, cohort.bytes.saturating_sub(cohort.untouched_bytes)]);
    resident.fold([0; 2], |sum, next| [sum[0] + next[0] as i64, sum[1] + next[1] as i64])
}
