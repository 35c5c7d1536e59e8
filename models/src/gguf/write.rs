//! Writes GGUF version 3 one row at a time, so that a model of any size needs almost no memory.
//! candle's writer wants every tensor in memory at once.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};

use super::types::{self, DType};
use super::{Metadata, Value};

const ALIGNMENT: usize = 32;
/// Below this a file is written before anyone could read a progress bar.
const PROGRESS_FROM_BYTES: usize = 32 << 20;

/// A tensor to write. One with a single row is written as a vector.
#[derive(Debug, Clone)]
pub struct TensorEntry {
    pub name: String,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// The third dimension, if it has one. Their rows are counted on.
    pub matrices: Option<usize>,
}

impl TensorEntry {
    fn bytes(&self) -> usize {
        self.all_rows() * types::row_bytes(self.dtype, self.cols)
    }

    fn all_rows(&self) -> usize {
        self.rows * self.matrices.unwrap_or(1)
    }
}

/// Writes a whole file. `row(tensor, row)` gives the encoded bytes of each row, in order.
pub fn write(
    out: &mut dyn Write,
    metadata: &Metadata,
    tensors: &[TensorEntry],
    mut row: impl FnMut(usize, usize) -> Vec<u8>,
) -> io::Result<()> {
    out.write_all(&header(metadata, tensors))?;
    let total: usize = tensors.iter().map(TensorEntry::bytes).sum();
    let progress = match total {
        ..PROGRESS_FROM_BYTES => ProgressBar::hidden(),
        _ => byte_progress("writing GGUF", total as u64),
    };
    for (index, tensor) in tensors.iter().enumerate() {
        for number in 0..tensor.all_rows() {
            let bytes = row(index, number);
            assert_eq!(bytes.len(), types::row_bytes(tensor.dtype, tensor.cols), "a row of {}", tensor.name);
            out.write_all(&bytes)?;
        }
        out.write_all(&[0; ALIGNMENT][..tensor.bytes().next_multiple_of(ALIGNMENT) - tensor.bytes()])?;
        progress.inc(tensor.bytes() as u64);
    }
    progress.finish_and_clear();
    Ok(())
}

pub(crate) fn byte_progress(label: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    ProgressBar::new(total).with_style(style.expect("a valid template")).with_message(label.to_owned())
}

fn header(metadata: &Metadata, tensors: &[TensorEntry]) -> Vec<u8> {
    let mut out = b"GGUF".to_vec();
    out.extend(3u32.to_le_bytes());
    put_length(&mut out, tensors.len());
    put_length(&mut out, metadata.entries().len());
    for (key, value) in metadata.entries() {
        put_string(&mut out, key);
        out.extend(type_id(value).to_le_bytes());
        put_value(&mut out, value);
    }
    let mut offset = 0;
    for tensor in tensors {
        put_string(&mut out, &tensor.name);
        let rows = Some(tensor.rows).filter(|_| tensor.all_rows() > 1);
        let dims = Vec::from_iter([Some(tensor.cols), rows, tensor.matrices].into_iter().flatten());
        out.extend((dims.len() as u32).to_le_bytes());
        dims.iter().for_each(|dim| put_length(&mut out, *dim));
        out.extend(types::id(tensor.dtype).to_le_bytes());
        put_length(&mut out, offset);
        offset += tensor.bytes().next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    out
}

fn put_length(out: &mut Vec<u8>, length: usize) {
    out.extend((length as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_length(out, text.len());
    out.extend(text.as_bytes());
}

fn type_id(value: &Value) -> u32 {
    match value {
        Value::U8(_) => 0,
        Value::I8(_) => 1,
        Value::U16(_) => 2,
        Value::I16(_) => 3,
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::U64(_) => 10,
        Value::I64(_) => 11,
        Value::F64(_) => 12,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U8(number) => out.push(*number),
        Value::I8(number) => out.extend(number.to_le_bytes()),
        Value::U16(number) => out.extend(number.to_le_bytes()),
        Value::I16(number) => out.extend(number.to_le_bytes()),
        Value::U32(number) => out.extend(number.to_le_bytes()),
        Value::I32(number) => out.extend(number.to_le_bytes()),
        Value::U64(number) => out.extend(number.to_le_bytes()),
        Value::I64(number) => out.extend(number.to_le_bytes()),
        Value::F32(number) => out.extend(number.to_le_bytes()),
        Value::F64(number) => out.extend(number.to_le_bytes()),
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => put_string(out, text),
        Value::Array(elements) => {
            out.extend(elements.first().map_or(0, type_id).to_le_bytes());
            put_length(out, elements.len());
            elements.iter().for_each(|element| put_value(out, element));
        }
    }
}
