//! The GGUF container: a checked, memory-mapped reader over candle's parser, and a streaming writer.

pub mod codebooks;
mod grids;
pub mod levels;
mod metadata;
mod preflight;
mod types;
mod write;

use std::collections::HashMap;
use std::io::Cursor;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use candle_core::quantized::gguf_file::Content;
pub use candle_core::quantized::gguf_file::Value;
use memmap2::Mmap;
pub use metadata::Metadata;
pub(crate) use preflight::needs_more;
use sha2::{Digest, Sha256};
pub use types::{DType, dequantize, quantize, row_bytes, type_name};
pub(crate) use types::{are_finite, check_finite, not_finite, random_blocks};
pub(crate) use write::byte_progress;
pub use write::{TensorEntry, write};

use crate::error::{Error, Result, invalid, unsupported};
use crate::files;

/// Where a tensor is, and how to read it. A vector is one row.
#[derive(Debug, Clone)]
pub struct TensorInfo {
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    shard: usize,
    bytes: Range<usize>,
}

/// The tensors of a model, in the one or more files that hold them.
pub struct Tensors {
    shards: Vec<Mmap>,
    infos: HashMap<String, TensorInfo>,
}

/// An open GGUF model. Every tensor is known to lie inside its file.
pub struct Gguf {
    pub metadata: Metadata,
    pub tensors: Tensors,
}

impl Gguf {
    /// Opens a file, and the rest of its set if it is the first part of a split model.
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_parts(path, Tensors::add_shard)
    }

    /// Reads only headers, which is all that `bytes` need give of each part. No tensor can be read.
    pub(crate) fn headers<B: Deref<Target = [u8]>>(
        path: &Path,
        bytes: impl Fn(&Path) -> Result<B>,
    ) -> Result<Self> {
        Self::from_parts(path, |tensors, path| {
            tensors.index(&bytes(path)?, usize::MAX).map_err(Error::in_file(path))
        })
    }

    fn from_parts(path: &Path, add: impl Fn(&mut Tensors, &Path) -> Result<Metadata>) -> Result<Self> {
        let mut tensors = Tensors { shards: Vec::new(), infos: HashMap::new() };
        let metadata = add(&mut tensors, path)?;
        for sibling in later_shards(path, &metadata).map_err(Error::in_file(path))? {
            add(&mut tensors, &sibling)?;
        }
        Ok(Self { metadata, tensors })
    }
}

impl Tensors {
    fn add_shard(&mut self, path: &Path) -> Result<Metadata> {
        let map = files::map(path)?;
        let metadata = self.index(&map, map.len()).map_err(Error::in_file(path))?;
        release(&map, 0..map.len());
        self.shards.push(map);
        Ok(metadata)
    }

    fn index(&mut self, file: &[u8], size: usize) -> Result<Metadata> {
        const TENSOR_COUNT: Range<usize> = 8..16;
        let index = preflight::check(file)?;
        let mut keys = file[..index.keys_end].to_vec();
        keys[TENSOR_COUNT].fill(0);
        let content = Content::read(&mut Cursor::new(keys)).map_err(|cause| invalid!("{cause}"))?;
        for preflight::Listed { name, dtype, rows, cols, offset } in index.tensors {
            let start = index.data_start.saturating_add(offset as usize);
            let end = start.saturating_add(rows * row_bytes(dtype, cols));
            if end > size {
                return Err(invalid!(
                    "the file is truncated: it has {size} bytes, but {name:?} ends at {end}"
                ));
            }
            let shard = self.shards.len();
            let info = TensorInfo { dtype, rows, cols, shard, bytes: start..end };
            if self.infos.insert(name.clone(), info).is_some() {
                return Err(invalid!("the tensor {name:?} is also in an earlier part of the model"));
            }
        }
        Ok(Metadata::from(content.metadata))
    }

    pub fn get(&self, name: &str) -> Option<&TensorInfo> {
        self.infos.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &TensorInfo)> {
        self.infos.iter().map(|(name, info)| (name.as_str(), info))
    }

    /// The tensor's rows, as they are in the file.
    pub fn data(&self, tensor: &TensorInfo) -> &[u8] {
        &self.shards[tensor.shard][tensor.bytes.clone()]
    }

    /// Of all their files, of which little is resident at a time.
    pub(crate) fn sha256(&self) -> String {
        const PIECE_BYTES: usize = 4 << 20;
        let mut hasher = Sha256::new();
        for map in &self.shards {
            for (index, piece) in map.chunks(PIECE_BYTES).enumerate() {
                hasher.update(piece);
                release(map, index * PIECE_BYTES..index * PIECE_BYTES + piece.len());
            }
        }
        files::hex(&hasher.finalize())
    }

    /// Drops the tensor's pages from the resident set. Reading it again is allowed, and faults them back.
    pub fn release(&self, tensor: &TensorInfo) {
        // A fault maps its neighbours too, up to a huge page on each side.
        const NEIGHBOURS: usize = 2 << 20;
        let map = &self.shards[tensor.shard];
        let Range { start, end } = tensor.bytes;
        release(map, start.saturating_sub(NEIGHBOURS)..(end + NEIGHBOURS).min(map.len()));
    }
}

fn release(map: &Mmap, bytes: Range<usize>) {
    // SAFETY: the mapping is shared, read-only and backed by a file, so dropped pages come back unchanged.
    // Advice is a hint: if it is refused, the pages stay until the mapping goes.
    let _ =
        unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
}

/// The names of all parts of a split model, given the name of the first: `NAME-00001-of-00003.gguf`.
pub(crate) fn shard_names(first: &str) -> Option<Vec<String>> {
    let (stem, count) = first.strip_suffix(".gguf")?.rsplit_once("-00001-of-")?;
    let count: u16 = count.parse().ok()?;
    Some((1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect())
}

fn later_shards(first: &Path, metadata: &Metadata) -> Result<Vec<PathBuf>> {
    let count = metadata.count("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(Vec::new());
    }
    if let Some(index @ 1..) = metadata.count("split.no")? {
        return Err(invalid!("this is part {} of a model in {count} files: give the first part", index + 1));
    }
    match shard_names(&first.file_name().unwrap_or_default().to_string_lossy()) {
        Some(names) if names.len() == count => {
            Ok(names[1..].iter().map(|n| first.with_file_name(n)).collect())
        }
        _ => Err(unsupported!("a model in {count} files must be named NAME-00001-of-{count:05}.gguf")),
    }
}
