//! What the searches of one process have found so far, and the lengths of its holders since.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use plateau_tracer::table::Origin;

use super::containers::read_length;
use super::contents::ObjectType;
use super::dominator::Identity;
use super::fates::Fate;
use super::look::Answer;
use super::naming::PathElement;
use crate::evidence::{Contents, Holder, Holding, Length, LengthProbe, Site};
use crate::sensors::census::Key;
use crate::sensors::symbols::Resolver;

/// The lengths of so many holders, the largest, are read at each reading.
const FOLLOWED_HOLDERS: usize = 64;
const MOST_TRIES: u32 = 2;
const READINGS_BETWEEN_TRIES: u32 = 12;

#[derive(Default)]
struct KnownHolder {
    index: usize,
    /// Containers that have the same name are one holder, and their lengths add up.
    probes: Vec<LengthProbe>,
    table: Option<Origin>,
    lengths: Vec<Length>,
    shares_entries_with: HashSet<usize>,
}

#[derive(Default)]
struct KnownSite {
    /// What it had kept when it was last searched, and the reading before that.
    bytes: u64,
    reading: u32,
    /// How often it has been searched at about that size.
    tries: u32,
    answer: Option<Answer>,
}

#[derive(Default)]
pub(super) struct Known {
    sites: HashMap<Key, KnownSite>,
    holders: HashMap<Identity, KnownHolder>,
}

fn words(steps: &[PathElement], resolver: &mut Resolver) -> Vec<String> {
    let mut words = Vec::from_iter(steps.iter().filter_map(|step| match step {
        PathElement::Named(name) => Some(name.clone()),
        PathElement::Block(origin) => resolver.line(*origin),
    }));
    words.dedup();
    words
}

impl Known {
    pub fn bytes_when_searched(&self, key: &Key) -> Option<u64> {
        self.sites.get(key).map(|site| site.bytes)
    }

    /// Whether a site was held by nothing with a name, as a list is while it is being built, and is worth another try.
    pub fn is_worth_retrying(&self, key: &Key, reading: u32) -> bool {
        let is_unnamed = |answer: &Answer| answer.fate == Fate::Held && answer.holder.is_none();
        let is_due =
            |site: &&KnownSite| site.tries < MOST_TRIES && reading >= site.reading + READINGS_BETWEEN_TRIES;
        self.sites.get(key).filter(is_due).is_some_and(|site| site.answer.as_ref().is_none_or(is_unnamed))
    }

    pub fn holder_of(&self, key: &Key) -> Option<&Identity> {
        Some(&self.sites.get(key)?.answer.as_ref()?.holder.as_ref()?.identity)
    }

    /// Whether this was a site's holder at its last search, and the only one.
    pub fn has_confirmed(&self, key: &Key, holder: &Identity) -> bool {
        let answer = self.sites.get(key).and_then(|site| site.answer.as_ref());
        self.holder_of(key) == Some(holder)
            && answer.is_some_and(|answer| !answer.may_have_had_another_holder)
    }

    /// Whether a site's holder has no cap, and has only lengthened for most of the time that it has been known.
    pub fn has_a_growing_holder(&self, key: &Key) -> bool {
        self.holder_of(key).filter(|holder| holder.cap.is_none()).is_some_and(|holder| {
            let lengths = &self.holders[holder].lengths;
            let rise = lengths.chunk_by(|before, after| before.entries <= after.entries).next();
            rise.is_some_and(|rise| {
                2 * rise.len() > lengths.len() && rise[0].entries < rise[rise.len() - 1].entries
            })
        })
    }

    /// `answers` has the largest site first. If the search `may_miss_pointers`, it takes back no earlier holder.
    pub fn learn(
        &mut self,
        answers: impl Iterator<Item = ((Key, u64), Option<Answer>)>,
        same_entries: &[[Identity; 2]],
        reading: u32,
        may_miss_pointers: bool,
    ) {
        let mut seen = HashSet::default();
        for ((key, bytes), answer) in answers {
            let known = self.sites.remove(&key).unwrap_or_default();
            let (before, tries) = (known.answer, if bytes > known.bytes { 1 } else { known.tries + 1 });
            let was_held =
                may_miss_pointers && before.as_ref().is_some_and(|before| before.fate == Fate::Held);
            // A name is not given up for a path without one, such as a stale pointer on a stack gives.
            let is_held = answer.as_ref().is_some_and(|now| now.fate == Fate::Held);
            let had_holder = is_held && before.as_ref().is_some_and(|before| before.holder.is_some());
            let answer = answer
                .filter(|now| (now.fate == Fate::Held || !was_held) && (now.holder.is_some() || !had_holder));
            if let Some(found) = answer.as_ref().and_then(|answer| answer.holder.as_ref()) {
                let index = self.holders.len();
                let new = || KnownHolder { index, ..KnownHolder::default() };
                let holder = self.holders.entry(found.identity.clone()).or_insert_with(new);
                if seen.insert(holder.index) {
                    holder.probes.clear();
                    holder.table = found.table.or(holder.table);
                }
                let probe = found
                    .length
                    .filter(|probe| seen.len() <= FOLLOWED_HOLDERS && !holder.probes.contains(probe));
                holder.probes.extend(probe);
            }
            self.sites.insert(key, KnownSite { bytes, reading, tries, answer: answer.or(before) });
        }
        for [one, other] in same_entries {
            if let Some(index) = self.holders.get(other).map(|other| other.index) {
                self.holders.entry(one.clone()).and_modify(|one| _ = one.shares_entries_with.insert(index));
            }
        }
    }

    pub fn read_lengths(&mut self, pid: u32, reading: u32) {
        for holder in self.holders.values_mut() {
            match read_length(pid, &holder.probes) {
                Some(entries) => {
                    holder.lengths.retain(|length| length.reading < reading);
                    holder.lengths.push(Length { reading, entries });
                }
                None => holder.probes.clear(),
            }
        }
    }

    pub fn holders(&self, resolver: &mut Resolver) -> Vec<Holder> {
        let mut holders = vec![Holder::default(); self.holders.len()];
        for (Identity { steps, is_own, container, cap }, known) in &self.holders {
            holders[known.index] = Holder {
                steps: words(steps, resolver),
                is_own: *is_own,
                container: *container,
                grown_at: known.table.map(|origin| resolver.stack(origin).0),
                cap: *cap,
                lengths: known.lengths.clone(),
                probes: known.probes.clone(),
                shares_entries_with: known.shares_entries_with.iter().copied().collect(),
            };
        }
        holders
    }

    /// A site with only the fields that a search fills.
    pub fn site(&self, key: Key, resolver: &mut Resolver) -> Site {
        let Some(Answer { fate, steps, is_chain, holder, counts, may_have_had_another_holder, .. }) =
            self.sites.get(&key).and_then(|site| site.answer.as_ref())
        else {
            return Site::default();
        };
        let holder = holder.as_ref().map(|holder| &self.holders[&holder.identity]);
        // A container that is always empty holds nothing, so the search has followed a stale pointer in it.
        if holder.and_then(|holder| holder.lengths.iter().map(|length| length.entries).max()) == Some(0) {
            return Site::default();
        }
        let holding = match fate {
            Fate::Held => Some(Holding::Held { steps: words(steps, resolver), is_chain: *is_chain }),
            Fate::Lost => Some(Holding::Lost),
            Fate::LostReference => Some(Holding::LostReference),
            Fate::Cycle => Some(Holding::Cycle),
            Fate::Unknown | Fate::Garbage | Fate::Unowned => None,
        };
        let mut objects: BTreeMap<String, u64> = BTreeMap::new();
        for (kind, count) in &counts.objects {
            let name = match kind {
                ObjectType::Named(name) => name.clone(),
                ObjectType::Task { coroutine, awaits } => {
                    let line = awaits.and_then(|future| resolver.line_within(future, coroutine));
                    format!(
                        "task {coroutine}{}",
                        line.map_or(String::new(), |line| format!(", waiting at {line}"))
                    )
                }
            };
            *objects.entry(name).or_default() += count;
        }
        Site {
            holding,
            holder: holder.map(|holder| holder.index),
            contents: Contents {
                blocks: counts.blocks,
                objects: objects.into_iter().collect(),
                bytes_outside_cap: counts.bytes_outside_cap,
                may_have_had_another_holder: *may_have_had_another_holder,
            },
            ..Site::default()
        }
    }
}
