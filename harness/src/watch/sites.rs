//! Allocation sites of other processes, in terms that hold across processes and outlast them.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use super::protocol::{Lines, Shared};
use crate::diagnose::{Frame, Key, Origin};
use crate::probe::process::Mapping;
use crate::probe::symbols::{Symbols, locate};
use crate::trace::table::{Site, mix};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Place {
    /// A file of code, and an offset in it.
    Native(String, u64),
    /// A function, a file and a line.
    Python(String, String, u32),
}

/// A place's number, and a hash of it that is the same in every run.
pub(super) type Known = (u32, u64);

#[derive(Default)]
pub(super) struct Sites {
    places: Vec<Place>,
    /// Each site's stack, and the call in which it first allocated.
    stacks: HashMap<Key, (Box<[u32]>, u32)>,
    /// The sites of processes that make marks, and so stand still while they are read.
    pub paused: HashSet<Key>,
}

impl Sites {
    /// `frames` remembers the places of one process's addresses.
    pub fn learn(
        &mut self,
        shared: &Shared,
        site: &Site,
        mappings: &[Mapping],
        frames: &mut HashMap<u64, Option<Known>>,
    ) -> Key {
        let mut place = |frame: u64| {
            let place = match frame & Lines::TAG {
                0 => locate(mappings, frame).map(|(module, offset)| Place::Native(module.into(), offset)),
                _ => {
                    shared.lines.get(frame).map(|(function, file, line)| Place::Python(function, file, line))
                }
            };
            let place = place.filter(
                |place| !matches!(place, Place::Native(module, _) if module.contains("plateau_shim")),
            )?;
            let hash = std::hash::BuildHasher::hash_one(
                &std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new(),
                &place,
            );
            self.places.push(place);
            Some((self.places.len() as u32 - 1, hash))
        };
        let known: Vec<Known> = shared
            .table
            .frames(site)
            .filter_map(|frame| *frames.entry(frame).or_insert_with(|| place(frame)))
            .collect();
        let key = Key::Site(site.kind(), known.iter().fold(1, |hash, place| mix(hash, place.1)));
        self.stacks
            .entry(key)
            .or_insert_with(|| (known.iter().map(|place| place.0).collect(), site.first_call.load(Relaxed)));
        key
    }

    pub fn origin(&self, key: Key, symbols: &Symbols) -> Option<Origin> {
        let (stack, first_call) = self.stacks.get(&key)?;
        let frames = |place: &u32| match &self.places[*place as usize] {
            Place::Native(module, offset) => symbols.frames(module, *offset),
            // The interpreter puts a frame of its own wherever C calls Python.
            Place::Python(function, ..)
                if ["<shim>", "<interpreter trampoline>"].contains(&function.as_str()) =>
            {
                Vec::new()
            }
            Place::Python(function, file, line) => {
                vec![Frame {
                    function: function.clone(),
                    source: Some((file.clone(), *line)),
                    module: String::new(),
                }]
            }
        };
        Some(Origin {
            stack: stack.iter().flat_map(frames).collect(),
            first_call: Some(u64::from(*first_call) + 1),
            ..Origin::default()
        })
    }
}
