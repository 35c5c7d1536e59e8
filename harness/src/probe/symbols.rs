//! Turns return addresses into functions, files and lines.

use std::path::Path;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolized, Symbolizer};

use super::process::Mapping;
use crate::diagnose::Frame;

/// A return address in terms that outlast the process: a file, and an offset in it.
pub(crate) fn locate(mappings: &[Mapping], address: u64) -> Option<(&str, u64)> {
    let index = mappings.partition_point(|mapping| mapping.addresses.end as u64 <= address);
    let mapping = mappings
        .get(index)
        .filter(|mapping| mapping.addresses.start as u64 <= address && mapping.is_file())?;
    Some((&mapping.name, address - mapping.addresses.start as u64 + mapping.offset))
}

pub(crate) struct Symbols(Symbolizer);

impl Symbols {
    pub fn new() -> Self {
        Self(Symbolizer::builder().enable_auto_reload(false).build())
    }

    /// The frames at a return address, innermost first: several where calls were inlined.
    pub fn frames(&self, module: &str, offset: u64) -> Vec<Frame> {
        // A return address is just past the call, and may belong to the next line.
        let input = Input::FileOffset(offset.saturating_sub(1));
        let module_name = Path::new(module).file_name().unwrap_or_default().to_string_lossy();
        let frame = |function: &str, code: Option<&CodeInfo>| Frame {
            function: function.into(),
            source: code.and_then(|code| Some((shorten(&code.to_path().to_string_lossy()), code.line?))),
            module: module_name.clone().into(),
        };
        // A rebuild during a hunt replaces this program's file, but the kernel still has the one that runs.
        let is_this_program = std::env::current_exe().is_ok_and(|program| program == Path::new(module));
        let file = if is_this_program { "/proc/self/exe" } else { module };
        match self.0.symbolize_single(&Source::Elf(Elf::new(file)), input) {
            // Without debug information the nearest exported name is found, even if it ended long before.
            Ok(Symbolized::Sym(symbol))
                if symbol.size.is_none_or(|size| size == 0 || symbol.offset < size) =>
            {
                let inlined = symbol
                    .inlined
                    .iter()
                    .rev()
                    .map(|inlined| frame(&inlined.name, inlined.code_info.as_ref()));
                inlined.chain([frame(&symbol.name, symbol.code_info.as_deref())]).collect()
            }
            _ => vec![frame(&format!("{offset:#x}"), None)],
        }
    }
}

/// A dependency's file is named from its crate on, without the user's home or the registry.
fn shorten(path: &str) -> String {
    let in_crate = path.split_once("/registry/src/").and_then(|(_, rest)| rest.split_once('/'));
    in_crate.map_or(path, |(_, rest)| rest).into()
}
