//! Where a case's memory comes from, in the terms of the user's own code.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use super::finding::{CallPath, Finding, Part};
use crate::evidence::{Code, FrameId, StackId, Stacks};
use crate::judge::{Case, Share};
use crate::sensors::files;
use crate::thresholds::DWARFED;

/// A tensor graph is kept at thousands of sites, most of them tiny.
const MAX_PARTS: usize = 200;
const LONGEST_CODE: usize = 160;

/// Adds up shares by a key. Each sum comes with its largest stack, and the largest sum is first.
fn sum_by<K: Hash + Eq + Ord + Clone>(
    shares: &[Share],
    key: impl Fn(StackId) -> Option<K>,
) -> Vec<(K, Share)> {
    let mut sums: HashMap<K, (Share, u64)> = HashMap::new();
    for (key, share) in shares.iter().filter_map(|share| Some((key(share.stack)?, *share))) {
        let (largest, sum) = sums.entry(key).or_insert((share, 0));
        *sum += share.bytes;
        *largest = if share.bytes > largest.bytes { share } else { *largest };
    }
    let mut sums =
        Vec::from_iter(sums.into_iter().map(|(key, (largest, bytes))| (key, Share { bytes, ..largest })));
    sums.sort_by_key(|(key, share)| (Reverse(share.bytes), key.clone()));
    sums
}

fn source_line(file: &str, line: u32) -> Option<String> {
    let text = std::fs::read(files::local(file)).ok()?;
    let line = text.split(|byte| *byte == b'\n').nth(line.checked_sub(1)? as usize)?;
    Some(
        String::from_utf8_lossy(line)
            .trim()
            .trim_start_matches('\u{FEFF}')
            .chars()
            .take(LONGEST_CODE)
            .collect(),
    )
}

/// A string in the code may be a prompt or a key, and a report is made to be passed on.
fn without_strings(code: &str) -> String {
    let (mut kept, mut characters) = (String::new(), code.chars());
    while let Some(character) = characters.next() {
        kept.push(character);
        if "\"'`".contains(character) {
            while let Some(inside) = characters.next().filter(|inside| *inside != character) {
                _ = (inside == '\\').then(|| characters.next());
            }
            kept.extend(['…', character]);
        }
    }
    kept
}

/// The frame of a library, below the location, that says most of what it was doing.
fn library_line(stacks: &Stacks, stack: StackId) -> Option<FrameId> {
    let location = *stacks.path(stack).first()?;
    let below = || {
        stacks
            .shown(stack)
            .into_iter()
            .take_while(|frame| *frame != location)
            .filter(|frame| stacks.frame(*frame).code == Code::Library)
    };
    // Under an interpreter, its lines say more than those of the native code beneath them.
    let is_interpreted = |frame: &FrameId| stacks.frame(*frame).module.is_empty();
    // In compiled code, the file that the user called into says more than the tensors and buffers under it.
    let file = |frame: FrameId| stacks.frame(frame).source.as_ref().map(|(file, _)| file);
    let in_called_file = || {
        let called = file(below().last()?)?;
        below().find(|frame| file(*frame) == Some(called))
    };
    (below().find(is_interpreted).or_else(in_called_file))
        .or_else(|| below().find(|frame| stacks.frame(*frame).has_name()))
}

/// `f at /x/site-packages/a/b.py:3` gives `a/b.py:3 in f`.
pub(super) fn file_first(frame: &str) -> String {
    let Some((function, file)) = frame.split_once(" at ") else { return frame.into() };
    let here = std::env::current_dir().map_or(String::new(), |folder| format!("{}/", folder.display()));
    let in_package = file
        .rsplit_once("-packages/")
        .or(file.rsplit_once("/lib/").filter(|(_, rest)| rest.starts_with("python3")))
        .map(|(_, rest)| rest);
    format!(
        "{} in {function}",
        in_package.or(file.strip_prefix(&here).filter(|_| here != "//")).unwrap_or(file)
    )
}

/// A finding with only the fields that say where.
pub(super) fn locate(Case { shares, holder, .. }: &Case, stacks: &Stacks) -> Finding {
    let words =
        |frames: &[FrameId]| Vec::from_iter(frames.iter().map(|frame| stacks.frame(*frame).to_string()));
    // The user's line that holds most comes first, by whatever way it was reached.
    let lines = sum_by(shares, |stack| stacks.path(stack).first().copied());
    let most = lines.iter().min_by_key(|(line, _)| stacks.frame(*line).code);
    // Under an event loop, what a library makes between two turns of the user's code lands on the line that
    // started the loop. A line that it leads to says more, unless it holds little.
    let is_deeper = |(_, share): &&(FrameId, Share)| {
        most.is_some_and(|(line, most)| {
            stacks.path(share.stack)[1..].contains(line) && share.bytes * DWARFED >= most.bytes
        })
    };
    let first_line = lines.iter().find(is_deeper).or(most).map(|(line, _)| *line);
    let mut paths = sum_by(shares, |stack| Some(stacks.path(stack)).filter(|path| !path.is_empty()));
    paths.sort_by_key(|(path, _)| Some(path[0]) != first_line);
    let path = |(frames, share): (Vec<FrameId>, Share)| {
        let verbatim =
            stacks.frame(frames[0]).source.as_ref().and_then(|(file, line)| source_line(file, *line));
        let (code, stack) = (verbatim.as_deref().map(without_strings), words(&stacks.shown(share.stack)));
        CallPath { frames: words(&frames), code, verbatim, stack, bytes: share.bytes }
    };
    let paths = Vec::from_iter(paths.into_iter().take(MAX_PARTS).map(path));
    let parts = sum_by(shares, |stack| Some(stacks.shown(stack)).filter(|shown| !shown.is_empty()));
    let library_lines = sum_by(shares, |stack| library_line(stacks, stack));
    let container = holder.and_then(|holder| holder.grown_at).and_then(|stack| {
        library_line(stacks, stack).filter(|line| stacks.frame(*line).source.is_some()).or(stacks.line(stack))
    });
    Finding {
        container: container
            .filter(|line| Some(*line) != first_line)
            .map(|line| stacks.frame(line).to_string()),
        location: paths.first().map(|path| path.frames[0].clone()),
        stack: paths.first().map(|path| path.stack.clone()).unwrap_or_default(),
        parts: parts
            .iter()
            .take(MAX_PARTS)
            .map(|(shown, share)| Part { stack: words(shown), bytes: share.bytes })
            .collect(),
        library_lines: library_lines
            .iter()
            .map(|(line, share)| (stacks.frame(*line).to_string(), share.bytes))
            .collect(),
        paths,
        ..Finding::default()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn strings_stay_out_of_stored_code() {
        let code = r#"ask("a \"secret\"", key='k', n=3) + "cut off"#;
        assert_eq!(super::without_strings(code), r#"ask("…", key='…', n=3) + "…""#);
    }
}
