//! Turns a tracer's stacks into functions, files and lines.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolized, Symbolizer};
use foldhash::HashMap;
use plateau_tracer::Table;
use plateau_tracer::table::{self, Language, Origin};

use super::image::Image;
use super::memory::Memory;
use super::{code, files};
use crate::evidence::{Code, Frame, FrameId, StackId, Stacks};
use crate::names::demangle;

thread_local! {
    /// It keeps each file that it has read open and indexed, and cannot move between threads.
    static SYMBOLIZER: RefCell<Option<Symbolizer>> = const { RefCell::new(None) };
}

/// Closes the files that this thread has read symbols from. In this process they would count as the subject's.
pub(crate) fn close_files() {
    SYMBOLIZER.take();
}

/// The stacks of a whole run, and what it takes to add to them.
#[derive(Default)]
pub(crate) struct Symbols {
    pub stacks: Stacks,
    /// The frames at each return address of each file, innermost first: several where calls were inlined.
    addresses: HashMap<(PathBuf, u32), Vec<FrameId>>,
}

/// What has been resolved of one table.
#[derive(Default)]
pub(crate) struct Resolved {
    frames: HashMap<table::Frame, Vec<FrameId>>,
    stacks: HashMap<Origin, (StackId, bool)>,
}

pub(crate) struct Resolver<'a> {
    pub symbols: &'a mut Symbols,
    pub resolved: &'a mut Resolved,
    pub table: &'a Table,
    pub program: &'a Path,
}

impl Resolver<'_> {
    /// Also says whether it is the stack of starting a thread.
    pub fn stack(&mut self, origin: Origin) -> (StackId, bool) {
        if let Some(known) = self.resolved.stacks.get(&origin) {
            return *known;
        }
        let table = &self.table.stacks;
        let mut frames = Vec::new();
        for frame in table.parts(origin).into_iter().flat_map(|stack| table.frames(stack)) {
            let resolve = || match (frame.language(), Vec::from_iter(table.text(frame.text()))) {
                (Language::Native, path) if path.is_empty() => {
                    self.symbols.native(self.program.into(), frame.position())
                }
                (Language::Native, path) => {
                    self.symbols.native(OsString::from_vec(path).into(), frame.position())
                }
                (_, text) => vec![self.symbols.python(&String::from_utf8_lossy(&text), frame.position())],
            };
            frames.extend(self.resolved.frames.entry(frame).or_insert_with(resolve).iter());
        }
        let stacks = &mut self.symbols.stacks;
        let mut plumbing =
            frames.iter().map(|frame| stacks.frame(*frame)).take_while(|frame| frame.code == Code::Plumbing);
        let is_of_a_thread = plumbing.any(|frame| code::starts_a_thread(&frame.function));
        *self.resolved.stacks.entry(origin).or_insert((stacks.add(frames), is_of_a_thread))
    }

    /// The innermost line of the user's code that was running under `function` when a block was made, or else that
    /// function's own line. `None` if the function was not running.
    pub fn line_within(&mut self, origin: Origin, function: &str) -> Option<String> {
        let (stack, stacks) = (self.stack(origin).0, &self.symbols.stacks);
        let frames = Vec::from_iter(stacks.shown(stack).into_iter().map(|frame| stacks.frame(frame)));
        let outer = frames.iter().position(|frame| frame.function.rsplit('.').next() == Some(function))?;
        let frame = frames[..outer].iter().find(|frame| frame.code == Code::Own).unwrap_or(&frames[outer]);
        let (file, line) = frame.source.as_ref()?;
        Some(format!("{}:{line}", file.rsplit('/').next()?))
    }

    /// A block, by the line that allocated it.
    pub fn line(&mut self, origin: Origin) -> Option<String> {
        let (stack, stacks) = (self.stack(origin).0, &self.symbols.stacks);
        let with_source = stacks.allocator(stack).filter(|frame| stacks.frame(*frame).source.is_some());
        let frame = Some(stacks.frame(with_source.or(stacks.path(stack).first().copied())?))
            .filter(|frame| frame.code != Code::Plumbing)?;
        Some(match &frame.source {
            Some((file, line)) => format!("a block from {}:{line}", file.rsplit('/').next()?),
            None => format!("a block from {frame}"),
        })
    }
}

impl Symbols {
    fn python(&mut self, text: &str, line: u32) -> FrameId {
        let (function, file) = text.split_once('\0').unwrap_or((text, ""));
        let code = code::of_python(function, file);
        self.stacks.add_frame(Frame {
            function: function.into(),
            source: Some((file.into(), line)),
            module: String::new(),
            code,
        })
    }

    fn native(&mut self, file: PathBuf, return_address: u32) -> Vec<FrameId> {
        let Self { stacks, addresses } = self;
        let look_up = |(file, _): &(PathBuf, u32)| {
            let frames = with_symbolizer(|symbolizer| symbolize(symbolizer, file, return_address));
            let is_tracer = |frame: &Frame| {
                frame.function.starts_with("plateau_tracer::")
                    || frame.function.contains("plateau_harness::sensors::")
            };
            frames
                .into_iter()
                .filter(|frame| !is_tracer(frame))
                .map(|frame| stacks.add_frame(frame))
                .collect()
        };
        addresses.entry((file, return_address)).or_insert_with_key(look_up).clone()
    }
}

fn with_symbolizer<T>(call: impl FnOnce(&Symbolizer) -> T) -> T {
    let new = || Symbolizer::builder().enable_auto_reload(false).enable_demangling(false).build();
    SYMBOLIZER.with_borrow_mut(|symbolizer| call(symbolizer.get_or_insert_with(new)))
}

/// A rebuild during a hunt replaces this program's file, but the kernel still has the one that runs.
fn source(file: &Path) -> Source<'static> {
    let is_this_program = std::env::current_exe().is_ok_and(|program| program == file);
    Source::Elf(Elf::new(if is_this_program { "/proc/self/exe".into() } else { files::local(file) }))
}

/// The name and the start of the variable that holds `address`, which is in the data of a program or a library.
pub(super) fn global_at(memory: &Memory, address: usize) -> Option<(String, usize)> {
    let image = Image::all(memory).find(|image| image.contains(address))?;
    let (file, offset) = (Path::new(image.path), Input::VirtOffset(address.wrapping_sub(image.bias) as u64));
    with_symbolizer(|symbolizer| match symbolizer.symbolize_single(&source(file), offset) {
        Ok(Symbolized::Sym(symbol)) if Some(symbol.offset) < symbol.size => {
            Some((demangle(&symbol.name), address - symbol.offset))
        }
        _ => None,
    })
}

/// The same variable in words, with its file.
pub(super) fn name_global(memory: &Memory, address: usize) -> String {
    let Some(image) = Image::all(memory).find(|image| image.contains(address)) else {
        return "a global".into();
    };
    let name = global_at(memory, address).map_or(String::new(), |(name, _)| format!("`{name}`, "));
    format!("{name}a global of {}", image.name())
}

fn symbolize(symbolizer: &Symbolizer, file: &Path, return_address: u32) -> Vec<Frame> {
    let module = file.file_name().unwrap_or_default().to_string_lossy();
    let frame = |function: String, info: Option<&CodeInfo>| {
        let source = info.and_then(|info| Some((info.to_path().to_string_lossy().into_owned(), info.line?)));
        let code = code::of_native(&function, source.as_ref().map(|source| source.0.as_str()), &module);
        Frame {
            function,
            source: source.map(|(file, line)| (from_its_crate(&file), line)),
            module: module.clone().into(),
            code,
        }
    };
    // A return address is just past the call, and may belong to the next line.
    match symbolizer
        .symbolize_single(&source(file), Input::VirtOffset(return_address.saturating_sub(1).into()))
    {
        // Without debug information the nearest exported name is found, even if it ended long before.
        Ok(Symbolized::Sym(symbol)) if symbol.size.is_none_or(|size| size == 0 || symbol.offset < size) => {
            let inlined = symbol
                .inlined
                .iter()
                .rev()
                .map(|inlined| frame(demangle(&inlined.name), inlined.code_info.as_ref()));
            inlined.chain([frame(demangle(&symbol.name), symbol.code_info.as_deref())]).collect()
        }
        _ => vec![frame(format!("{return_address:#x}"), None)],
    }
}

/// A dependency's file is named from its crate on, without the user's home or the registry.
fn from_its_crate(path: &str) -> String {
    let in_crate = path.split_once("/registry/src/").and_then(|(_, rest)| rest.split_once('/'));
    in_crate.map_or(path, |(_, rest)| rest).into()
}
