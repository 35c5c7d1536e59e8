//! The types whose values are looked up, against gguf-py, and whole mixes of types against llama-quantize.

use std::fs;
use std::process::Command;

use plateau_models::gguf::{dequantize, type_name};
use plateau_models::{Blueprint, DType, LlamaShape, Role, Source, TensorSpec, synthetic};

use crate::support::{Folder, Run};
use crate::{given, llama_cpp_source};

const DEQUANTIZE: &str = "\
import pathlib, sys, numpy, gguf
for path in map(pathlib.Path, sys.argv[1:]):
    values = gguf.dequantize(numpy.fromfile(path, numpy.uint8), gguf.GGMLQuantizationType[path.name])
    values.astype(numpy.float32).tofile(path.with_suffix('.floats'))
";

/// There are enough random blocks to reach every entry of each codebook.
#[test]
#[ignore = "needs llama.cpp's gguf-py"]
fn each_type_with_a_table_dequantises_exactly_as_in_gguf_py() {
    let (folder, mut rng) = (Folder::new(), fastrand::Rng::with_seed(1));
    let types = Vec::from_iter(DType::all().filter(|dtype| dtype.uses_table()));
    assert_eq!(types.len(), 10);
    let paths = Vec::from_iter(types.iter().map(|dtype| {
        let spec = TensorSpec::matrix(Role::Up, "", [1, 1 << 19], *dtype);
        folder.write(type_name(*dtype), synthetic::random_row(&spec, &mut rng))
    }));
    Command::new(given("PLATEAU_TEST_TOOLS", "torch/bin/python"))
        .env("PYTHONPATH", llama_cpp_source("gguf-py"))
        .args(["-c", DEQUANTIZE])
        .args(&paths)
        .exits(0);
    for (dtype, path) in types.into_iter().zip(paths) {
        let theirs = fs::read(path.with_extension("floats")).unwrap();
        let theirs = Vec::from_iter(theirs.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)));
        assert!(dequantize(dtype, &fs::read(path).unwrap()) == theirs, "{dtype:?}");
    }
}

#[test]
#[ignore = "needs llama.cpp"]
fn a_model_is_sized_as_llama_quantize_writes_it() {
    let folder = Folder::new();
    // One has rows that fill blocks of 256, and the other mostly does not.
    for (dim, kv_heads, tied) in [(512, 2, false), (320, 8, true)] {
        let shape =
            LlamaShape { layers: 16, dim, ffn_dim: 768, heads: 8, kv_heads, vocab: 2048, ..synthetic::TINY };
        let config = plateau_models::Config { tied, ..shape.config() };
        let (source, out) =
            (folder.model(&Blueprint::uniform("sized", config, DType::F16)), folder.path("out.gguf"));
        for name in ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_XS", "Q3_K_M"] {
            crate::llama_cpp("llama-quantize").args([&source, &out]).arg(name).exits(0);
            let real = Source::Path(out.clone()).outline().unwrap().weight_bytes.0 as f64;
            let planned = Source::Path(source.clone())
                .outline()
                .unwrap()
                .quantized(name.parse().unwrap())
                .weight_bytes
                .0 as f64;
            assert!((planned / real - 1.0).abs() < 0.005, "{name} at {dim}: {planned} for {real}");
        }
    }
}
