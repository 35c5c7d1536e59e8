//! A walk over the header before candle parses it. candle's parser panics on a zero alignment, trusts
//! dimensions, keeps the last of two equal names, and turns each byte of an array into a 32-byte value. It also
//! knows too few types, so the list of tensors is taken from here.

use std::collections::HashSet;

use super::types;
use crate::error::{Result, invalid, unsupported};

// Published models stay far below these: the largest vocabularies have under a million values.
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_VALUES: u64 = 1 << 22;
const MAX_HEADER_BYTES: usize = 256 << 20;
const MAX_NESTING: usize = 4;
const MAX_ELEMENTS: u64 = 1 << 40;

const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(super) struct Listed {
    pub name: String,
    pub dtype: types::DType,
    pub rows: usize,
    pub cols: usize,
    pub offset: u64,
}

pub(super) struct Index {
    pub keys_end: usize,
    pub data_start: usize,
    pub tensors: Vec<Listed>,
}

pub(super) fn check(file: &[u8]) -> Result<Index> {
    walk(&mut Header::new(file))
}

/// Whether `start` ends inside a header that is sound so far.
pub(crate) fn needs_more(start: &[u8]) -> bool {
    let mut header = Header::new(start);
    start.is_empty() || walk(&mut header).is_err() && header.has_run_out
}

fn walk(header: &mut Header) -> Result<Index> {
    let file = header.file;
    if !file.starts_with(b"GGUF") {
        return Err(match file {
            [] => invalid!("the file is empty"),
            _ if file.starts_with(b"version https://git-lfs") => {
                invalid!("this is a Git LFS pointer, not the model: run `git lfs pull`")
            }
            _ => invalid!("not a GGUF file: it starts with \"{}\"", file[..file.len().min(8)].escape_ascii()),
        });
    }
    match header.u32()? {
        2 | 3 => {}
        version if (1..=3).contains(&version.swap_bytes()) => {
            return Err(unsupported!("big-endian GGUF files are not supported"));
        }
        version => return Err(unsupported!("GGUF version {version} is not supported; 2 and 3 are")),
    }
    let tensors = header.count("tensors", MAX_TENSORS)?;
    let keys = header.count("metadata keys", MAX_KEYS)?;

    let (mut names, mut alignment) = (HashSet::new(), 32);
    for _ in 0..keys {
        let key = header.unique_name(&mut names)?;
        let kind = header.u32()?;
        if key == "general.alignment" {
            alignment = if kind == U32 { header.u32()? as usize } else { 0 };
            if !alignment.is_power_of_two() {
                return Err(invalid!("general.alignment must be a 32-bit power of two"));
            }
        } else {
            header.skip_value(kind, 0)?;
        }
    }
    names.clear();
    let keys_end = header.at;
    let tensors = (0..tensors)
        .map(|_| header.unique_name(&mut names).and_then(|name| header.tensor(name)))
        .collect::<Result<_>>()?;
    Ok(Index { keys_end, data_start: header.at.next_multiple_of(alignment), tensors })
}

struct Header<'a> {
    file: &'a [u8],
    at: usize,
    values: u64,
    has_run_out: bool,
}

impl<'a> Header<'a> {
    /// Begins after the magic number.
    fn new(file: &'a [u8]) -> Self {
        Self { file, at: 4, values: 0, has_run_out: false }
    }

    fn take(&mut self, length: u64) -> Result<&'a [u8]> {
        let end = self.at.saturating_add(length as usize);
        let Some(bytes) = self.file.get(self.at..end) else {
            self.has_run_out = end <= MAX_HEADER_BYTES;
            let (at, size) = (self.at, self.file.len());
            return Err(invalid!(
                "the file is truncated or corrupt: its header needs {length} bytes at offset {at}, of {size}"
            ));
        };
        if end > MAX_HEADER_BYTES {
            return Err(invalid!("the header is larger than the limit of {} MiB", MAX_HEADER_BYTES >> 20));
        }
        self.at = end;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take(4).map(bytemuck::pod_read_unaligned)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take(8).map(bytemuck::pod_read_unaligned)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        match self.u64()? {
            count if count <= limit => Ok(count),
            count => {
                Err(invalid!("the header is corrupt: it claims {count} {what}, and the limit is {limit}"))
            }
        }
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    fn unique_name(&mut self, seen: &mut HashSet<&'a str>) -> Result<&'a str> {
        let at = self.at;
        let name =
            str::from_utf8(self.string()?).ok().filter(|name| name.len() < 1024 && !name.contains('\0'));
        let name = name.ok_or_else(|| invalid!("the header is corrupt: there is no name at offset {at}"))?;
        if seen.insert(name) { Ok(name) } else { Err(invalid!("the header names {name:?} twice")) }
    }

    fn skip_value(&mut self, kind: u32, depth: usize) -> Result<()> {
        match kind {
            0 | 1 | 7 => self.take(1).map(drop),
            2 | 3 => self.take(2).map(drop),
            4..=6 => self.take(4).map(drop),
            10..=12 => self.take(8).map(drop),
            STRING => self.string().map(drop),
            ARRAY if depth < MAX_NESTING => {
                let element = self.u32()?;
                let length = self.count("array elements", MAX_VALUES - self.values)?;
                self.values += length;
                (0..length).try_for_each(|_| self.skip_value(element, depth + 1))
            }
            ARRAY => Err(invalid!("the header nests arrays more than {MAX_NESTING} deep")),
            _ => Err(invalid!("the header is corrupt: unknown value type {kind} before offset {}", self.at)),
        }
    }

    fn tensor(&mut self, name: &str) -> Result<Listed> {
        let rank = self.u32()?;
        if !(1..=4).contains(&rank) {
            return Err(invalid!("{name:?} has {rank} dimensions, not 1 to 4"));
        }
        let dims = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        let elements = dims.iter().fold(1u64, |product, dim| product.saturating_mul(*dim));
        if !(1..=MAX_ELEMENTS).contains(&elements) {
            return Err(invalid!("{name:?} has the impossible shape {dims:?}"));
        }
        let dtype = types::from_id(self.u32()?, name)?;
        if !dims[0].is_multiple_of(dtype.block_size() as u64) {
            let (cols, kind) = (dims[0], types::type_name(dtype));
            return Err(invalid!("{name:?} has rows of {cols} values, which do not fill {kind} blocks"));
        }
        Ok(Listed {
            name: name.into(),
            dtype,
            rows: (elements / dims[0]) as usize,
            cols: dims[0] as usize,
            offset: self.u64()?,
        })
    }
}
