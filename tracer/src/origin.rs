//! Where an allocation is made, found at the least cost.
//!
//! An interpreter's stack is always read, which takes a few cycles for each frame. A native stack can be sixty frames
//! deep, at several times the cost, so in a sampled table it is first guessed: two allocations nearly always have the same
//! one if they agree in their size, their stack pointer, their innermost frames and their interpreted stack. A sample of the
//! guesses is checked, and one that is ever found wrong is not made again.
//!
//! So a site has all of its blocks, and its curve has no noise. What a wrong guess gets wrong is outer native frames.
//!
//! Imports run a million stacks once each. There a stack is described only once it has been seen often, and until then
//! its blocks count for the statement that imports.

use crate::table::{Kind, Origin, StackId};
use crate::unwind::{self, Here};
use crate::{Host, Table, mix};

/// The native frames that a guess goes by. Under an interpreter its lines say most of what outer frames would.
const NATIVE_FRAMES: usize = 6;
const FRAMES_UNDER_AN_INTERPRETER: usize = 2;
/// One guess in this many is checked, and one for each so many bytes.
const CHECK_ONE_IN: u64 = 256;
const CHECK_BYTES: u64 = 64 << 10;
/// In place of the origin of a guess that has been wrong.
const AMBIGUOUS: u64 = u64::MAX;

/// The stack of an import is described at this many blocks, or at one of this size.
const OFTEN: u64 = 64;
const LARGE: usize = 16 << 10;
/// About this many of those stacks are new for each place in the code that is.
const STACKS_FOR_A_PLACE: u64 = 4;

/// Hashes of a thread's frames in an interpreter.
#[derive(Clone, Copy, Default)]
pub struct Interpreted {
    /// Of those inside the innermost import, or of all. It is 0 if there are none.
    pub frames: u64,
    /// Of the statement that makes that import, or 0.
    pub import: u64,
}

/// These keep apart the kinds of key that share a cache.
const GUESS: u64 = 2;
const WHOLE: u64 = 3;
const NATIVE: u64 = 4;
const INTERPRETED: u64 = 5;
const TIMES_SEEN: u64 = 6;
const IMPORT: u64 = 7;

/// That of a block which has just been made.
#[inline(always)]
pub(crate) fn of_block<H: Host>(table: &Table, size: usize, kind: Kind, birth: u64) -> Origin {
    let (here, Interpreted { frames: interpreted, import }) = (Here::now(), H::interpreted_key());
    if import != 0
        && size < LARGE
        && let Some(origin) = of_rare_import::<H>(table, interpreted, import)
    {
        return origin;
    }
    let frames = match (interpreted, kind) {
        _ if !table.is_sampled() => return unwound::<H>(table, here, interpreted),
        (0, _) => NATIVE_FRAMES,
        (_, Kind::Pooled) => 0,
        _ => FRAMES_UNDER_AN_INTERPRETER,
    };
    let Some(innermost) = unwind::hash(table, here, frames, interpreted != 0) else {
        return unwound::<H>(table, here, interpreted);
    };
    let size_class = if size < 1024 { size / 16 } else { 64 + size.ilog2() as usize };
    // An import recurses to every depth, and its libraries' constructors have a million stacks. So there one sample stands.
    let place = if import == 0 { here.depth() << 8 | size_class } else { 0 };
    let key = mix(mix(mix(GUESS, interpreted), innermost), place as u64);
    let is_checked = (import == 0 || size >= LARGE)
        && (mix(0, birth) >> 32) % CHECK_BYTES < CHECK_BYTES / CHECK_ONE_IN + size as u64;
    match table.stacks.cache().get(key) {
        Some(guess) if guess != AMBIGUOUS && !is_checked => Origin(guess as u32),
        guess => checked::<H>(table, here, interpreted, key, guess),
    }
}

/// That of the calling thread, for certain.
#[inline(always)]
pub fn here<H: Host>(table: &Table) -> Origin {
    unwound::<H>(table, Here::now(), H::interpreted_key().frames)
}

/// `None` for a stack that has been seen often.
#[inline(never)]
fn of_rare_import<H: Host>(table: &Table, interpreted: u64, import: u64) -> Option<Origin> {
    let (cache, key) = (table.stacks.cache(), mix(TIMES_SEEN, interpreted));
    let times = Some(cache.get(key).unwrap_or(0)).filter(|times| *times < OFTEN)?;
    cache.set(key, times + 1);
    if times == 0 && (key >> 32).is_multiple_of(STACKS_FOR_A_PLACE) {
        table.stacks.count_new_frame();
    }
    let describe = || table.stacks.origin(StackId::default(), H::interpreted_stack(table, true)).0.into();
    cache
        .get_or(mix(IMPORT, import), || Some(table.spare_stacks.run(describe)))
        .map(|origin| Origin(origin as u32))
}

#[inline(never)]
fn checked<H: Host>(table: &Table, here: Here, interpreted: u64, key: u64, guess: Option<u64>) -> Origin {
    let origin = unwound::<H>(table, here, interpreted);
    match guess {
        None => table.stacks.cache().set(key, origin.0.into()),
        Some(guess) if guess == AMBIGUOUS || guess == origin.0.into() => {}
        Some(_) => table.stacks.cache().set(key, AMBIGUOUS),
    }
    origin
}

/// Walking a stack that is known takes little room. Describing a new one takes a spare stack.
#[inline(never)]
fn unwound<H: Host>(table: &Table, here: Here, interpreted: u64) -> Origin {
    let cache = table.stacks.cache();
    let key = |native: u64| mix(mix(WHOLE, interpreted), native);
    let native = unwind::hash(table, here, usize::MAX, interpreted != 0);
    if let Some(origin) = native.and_then(|native| cache.get(key(native))) {
        return Origin(origin as u32);
    }
    let remembered = |key: Option<u64>, describe: &dyn Fn() -> StackId| {
        let describe = || u64::from(table.spare_stacks.run(describe).0);
        StackId(key.and_then(|key| cache.get_or(key, || Some(describe()))).unwrap_or_else(describe) as u32)
    };
    let is_interpreted = interpreted != 0;
    let native_key = native.map(|native| mix(mix(NATIVE, is_interpreted.into()), native));
    let origin = table.stacks.origin(
        remembered(native_key, &|| unwind::capture(table, here, is_interpreted)),
        match is_interpreted {
            true => remembered(Some(mix(INTERPRETED, interpreted)), &|| H::interpreted_stack(table, false)),
            false => StackId::default(),
        },
    );
    native.inspect(|native| cache.set(key(*native), origin.0.into()));
    origin
}
