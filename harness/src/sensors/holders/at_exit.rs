//! What a search at exit may be believed in.
//!
//! The program's functions have returned by then. What their variables held has been freed or has become garbage, so a
//! container with a cap can seem to be the only holder of a leak.

use std::cell::LazyCell;

use foldhash::HashSet;

use super::known::Known;
use super::look::Answer;
use crate::sensors::census::{Census, Key};

/// Drops the answers that may mislead, and counts the `garbage` that cannot have come from the program's ending.
pub(super) fn settle<'a>(
    sites: impl Iterator<Item = (Key, &'a mut Option<Answer>)>,
    known: &Known,
    garbage: &mut Vec<u32>,
    census: &mut Census,
) {
    let (renewed, mut evicting) = (census.renewed_sites(), HashSet::default());
    for (key, answer) in sites {
        let Some(Answer { holder: Some(holder), has_garbage, .. }) = answer else { continue };
        if holder.identity.cap.is_none() {
            continue;
        }
        // Its old entries were garbage before the end, if it had them alone or if blocks as old have been freed.
        let evicts = known.holder_of(&key) == Some(&holder.identity) || renewed.contains(&key);
        if known.has_a_growing_holder(&key) || *has_garbage && !evicts {
            *answer = None;
        } else if *has_garbage {
            evicting.insert(key);
        }
    }
    garbage.retain(|slot| census.site_in(*slot).is_some_and(|key| evicting.contains(&key)));
    census.move_to_garbage(garbage, census.readings() - 1, 0);
}

/// For a search that began after `reading`, and may have seen the program's end. If something that had been growing was
/// freed by then, it may have had the entries of any capped holder that no earlier search saw alone with them.
pub(super) fn doubt_caps<'a>(
    sites: impl Iterator<Item = (Key, &'a mut Option<Answer>)>,
    known: &Known,
    census: &Census,
    reading: u32,
) {
    let has_freed_growth = LazyCell::new(|| census.has_freed_growth_at(reading));
    for (key, answer) in sites {
        // A library's native cache has no node, and no variable of the program's has its entries.
        if let Some(Answer { holder: Some(holder), may_have_had_another_holder, .. }) = answer
            && holder.identity.cap.is_some()
            && holder.node.is_some()
        {
            *may_have_had_another_holder = !known.has_confirmed(&key, &holder.identity) && *has_freed_growth;
        }
    }
}
