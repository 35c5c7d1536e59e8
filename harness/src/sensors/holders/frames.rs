//! The variables of CPython's frames and closures.

use super::python::{Object, Python, Shape};
use crate::sensors::memory::WORD;

/// Offsets in a frame.
struct Layout {
    code: usize,
    globals: usize,
    variables: usize,
}

/// The most variables that a function is taken to have.
const MAX_VARIABLES: usize = 512;

pub(super) struct Variable {
    pub name: String,
    pub function: String,
    pub file: String,
}

impl Python<'_> {
    fn layout(&self) -> Layout {
        let (code, globals, variables) = match self.minor {
            ..=9 => (32, 48, 360),
            10 => (32, 48, 352),
            11 => (32, 16, 72),
            12 | 13 => (0, 24, 72),
            _ => (0, 24, 80),
        };
        Layout { code, globals, variables }
    }

    /// Since 3.14, the low bits of a reference in a frame are a tag.
    pub fn untagged(&self, word: usize) -> usize {
        if self.minor >= 14 { word & !3 } else { word }
    }

    fn shaped(&self, field: usize, shape: Shape) -> Option<Object<'_>> {
        self.object_at(self.untagged(self.memory.word(field))).filter(|object| object.kind.shape == shape)
    }

    /// The code of the frame whose field for it is at `field`, if a frame is there.
    pub fn code_of_frame(&self, field: usize) -> Option<Object<'_>> {
        let Layout { code, globals, .. } = self.layout();
        self.shaped(field, Shape::Code).filter(|_| self.shaped(field - code + globals, Shape::Dict).is_some())
    }

    /// The variable that the word at `slot` is, if that is in a frame which starts at or after `floor`.
    pub fn local(&self, slot: usize, floor: usize) -> Option<Variable> {
        let Layout { code, variables, .. } = self.layout();
        let frames =
            (0..MAX_VARIABLES).map_while(|index| Some((index, slot.checked_sub(variables + index * WORD)?)));
        let mut frames = frames.take_while(|(_, frame)| *frame >= floor);
        let (index, code) =
            frames.find_map(|(index, frame)| Some((index, self.code_of_frame(frame + code)?)))?;
        self.variable(&code, |names| names.get(index))
    }

    /// The variable of a function's closure that `cell` is.
    pub fn enclosed(&self, function: &Object, cell: usize) -> Option<Variable> {
        let cells = self.items(&self.shaped(self.field(function, "__closure__")?, Shape::Tuple)?);
        let from_end = cells.step_by(WORD).rev().position(|slot| self.memory.word(slot) == cell)?;
        let code = (2..8).find_map(|index| self.shaped(function.address + index * WORD, Shape::Code))?;
        self.variable(&code, |names| names.iter().nth_back(from_end))
    }

    /// `choose` gets the names of the code's locals, then of its cells, and then of its free variables.
    fn variable(&self, code: &Object, choose: impl Fn(&[usize]) -> Option<&usize>) -> Option<Variable> {
        let file = self.field(code, "co_filename")?;
        let tuples = match self.minor {
            ..=10 => ["co_varnames", "co_cellvars", "co_freevars"]
                .iter()
                .filter_map(|name| self.field(code, name))
                .collect(),
            _ => vec![file - 2 * WORD],
        };
        let tuples = tuples.into_iter().filter_map(|field| self.shaped(field, Shape::Tuple));
        let names = Vec::from_iter(tuples.flat_map(|tuple| self.items(&tuple).step_by(WORD)));
        let [name, function, file] = [*choose(&names)?, self.field(code, "co_name")?, file]
            .map(|field| self.text(self.memory.word(field)));
        Some(Variable { name: name?, function: function?, file: file? })
    }
}
