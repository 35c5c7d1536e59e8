//! Stacks by number. The same stack has the same number in every process and every trial.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Whose code a frame is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Code {
    Own,
    Library,
    /// Allocators, containers and the like, which every allocation passes through.
    Plumbing,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Frame {
    /// An offset in hexadecimal if there is no symbol.
    pub function: String,
    pub source: Option<(String, u32)>,
    /// The name of the program or library; empty for a frame of an interpreter.
    pub module: String,
    pub code: Code,
}

impl Frame {
    pub fn has_name(&self) -> bool {
        !self.function.starts_with("0x")
    }

    pub fn is_in_same_function(&self, other: &Self) -> bool {
        self.function == other.function && self.file() == other.file()
    }

    pub fn file(&self) -> &str {
        self.source.as_ref().map_or(&self.module, |(file, _)| file)
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Some((file, line)) => write!(f, "{} at {file}:{line}", self.function),
            None => write!(f, "{} in {}", self.function, self.module),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct FrameId(u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct StackId(u32);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Stacks {
    frames: Vec<Frame>,
    /// Innermost first.
    stacks: Vec<Vec<FrameId>>,
    #[serde(skip)]
    frame_ids: HashMap<Frame, FrameId>,
    #[serde(skip)]
    stack_ids: HashMap<Vec<FrameId>, StackId>,
}

impl Stacks {
    pub fn add_frame(&mut self, frame: Frame) -> FrameId {
        *self.frame_ids.entry(frame).or_insert_with_key(|frame| {
            self.frames.push(frame.clone());
            FrameId(self.frames.len() as u32 - 1)
        })
    }

    pub fn add(&mut self, frames: Vec<FrameId>) -> StackId {
        *self.stack_ids.entry(frames).or_insert_with_key(|frames| {
            self.stacks.push(frames.clone());
            StackId(self.stacks.len() as u32 - 1)
        })
    }

    /// A copy that can be read, but not added to.
    pub fn snapshot(&self) -> Self {
        Self { frames: self.frames.clone(), stacks: self.stacks.clone(), ..Self::default() }
    }

    /// Gives frames other file names. No frame can be added after that.
    pub fn rename_files<'a>(&mut self, names: impl Iterator<Item = &'a (String, String)>) {
        let names: HashMap<_, _> = names.map(|(old, new)| (old, new)).collect();
        for (file, _) in self.frames.iter_mut().filter_map(|frame| frame.source.as_mut()) {
            names.get(file).inspect(|name| file.clone_from(name));
        }
    }

    pub fn frame(&self, frame: FrameId) -> &Frame {
        &self.frames[frame.0 as usize]
    }

    /// All of them, innermost first.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = &Frame> {
        self.stacks[stack.0 as usize].iter().map(|frame| self.frame(*frame))
    }

    /// The frame that called the allocator or the kernel, plumbing or not.
    pub fn innermost(&self, stack: StackId) -> Option<&Frame> {
        self.stacks[stack.0 as usize].first().map(|frame| self.frame(*frame))
    }

    fn filtered(&self, stack: StackId, keep: fn(&Frame) -> bool) -> impl Iterator<Item = FrameId> {
        self.stacks[stack.0 as usize].iter().copied().filter(move |frame| keep(self.frame(*frame)))
    }

    /// A stack as reports show it: without its plumbing, unless that is all there is.
    pub fn shown(&self, stack: StackId) -> Vec<FrameId> {
        let shown = Vec::from_iter(self.filtered(stack, |frame| frame.code != Code::Plumbing));
        if shown.is_empty() { self.stacks[stack.0 as usize].clone() } else { shown }
    }

    /// The frames that say what the program was doing, innermost first: those of the user's own code, or
    /// if there are none, those of libraries. In a stripped library the exported functions stand for the rest.
    pub fn path(&self, stack: StackId) -> Vec<FrameId> {
        let own = Vec::from_iter(self.filtered(stack, |frame| frame.code == Code::Own));
        let named =
            || Vec::from_iter(self.filtered(stack, |frame| frame.code == Code::Library && frame.has_name()));
        let nonempty = |path: Vec<FrameId>| Some(path).filter(|path| !path.is_empty());
        nonempty(own).or_else(|| nonempty(named())).unwrap_or_else(|| self.shown(stack))
    }

    /// The frames below the innermost line of the user's own code, or all of them if it has none.
    fn below_own_code(&self, stack: StackId) -> impl Iterator<Item = &Frame> {
        self.frames(stack).take_while(|frame| frame.code != Code::Own)
    }

    /// Whether it is of loading a package that is not the user's, or of starting CUDA's driver, which loads as much.
    pub fn is_of_an_import(&self, stack: StackId) -> bool {
        const LOADERS: [&str; 2] = ["<frozen importlib", "node:internal/modules/"];
        const DRIVER_STARTS: [&str; 2] = ["cuInit", "cuDevicePrimaryCtxRetain"];
        self.below_own_code(stack).any(|frame| {
            LOADERS.iter().any(|loader| frame.file().starts_with(loader))
                || DRIVER_STARTS.contains(&frame.function.as_str())
        })
    }

    /// Whether the user's own line made the blocks, with no line of a library's between.
    pub fn is_of_own_line(&self, stack: StackId) -> bool {
        let is_a_librarys_line = |frame: &Frame| frame.code == Code::Library && frame.source.is_some();
        self.line(stack).is_some_and(|line| self.frame(line).code == Code::Own)
            && !self.is_of_an_import(stack)
            && !self.below_own_code(stack).any(is_a_librarys_line)
    }

    /// The line that the user should open.
    pub fn line(&self, stack: StackId) -> Option<FrameId> {
        self.path(stack).first().copied()
    }

    /// The frame that asked for the memory.
    pub fn allocator(&self, stack: StackId) -> Option<FrameId> {
        self.filtered(stack, |frame| frame.code != Code::Plumbing).next()
    }
}
