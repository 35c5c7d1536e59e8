use std::fs;

use plateau_models::{DEFAULT_MODEL, Specials, Tokenizer};

use crate::support::{Folder, Run, plateau};
use crate::{assert_tokenizes_as_llama_cpp, llama_cpp, llama_cpp_source};

const SEPARATOR: &str = "\n__ggml_vocab_test__\n";

fn cases(vocabulary: &str) -> String {
    fs::read_to_string(llama_cpp_source(&format!("models/ggml-vocab-{vocabulary}.gguf.inp"))).unwrap()
}

#[test]
#[ignore = "needs llama.cpp's vocabulary files"]
fn every_case_of_llama_cpps_vocabulary_tests_matches() {
    for vocabulary in
        "gpt-2 llama-spm starcoder refact llama-bpe qwen2 qwen35 phi-3 command-r deepseek-coder deepseek-llm gemma-4 bert-bge"
            .split(' ')
    {
        let path = llama_cpp_source(&format!("models/ggml-vocab-{vocabulary}.gguf"));
        let (tokenizer, cases) = (Tokenizer::open(&path).unwrap(), cases(vocabulary));
        let expected = fs::read_to_string(path.with_added_extension("out")).unwrap();
        assert!(
            expected.lines().count() > 40
                && expected.lines().count() == cases.split_terminator(SEPARATOR).count()
        );
        for (text, ids) in cases.split_terminator(SEPARATOR).zip(expected.lines()) {
            let tokens = tokenizer.encode(text, false, Specials::AsText);
            assert_eq!(
                tokens.iter().map(|token| token.0.to_string()).collect::<Vec<_>>().join(" "),
                ids.trim(),
                "{vocabulary}: {text:?}"
            );
            // WordPiece drops case, accents and spacing.
            assert!(vocabulary == "bert-bge" || tokenizer.decode(&tokens) == text, "{vocabulary}: {text:?}");
        }
    }
}

#[test]
#[ignore = "needs llama.cpp and the default model"]
fn llama_cpp_loads_what_convert_writes_and_tokenizes_the_same() {
    let folder = Folder::new();
    let (model, text) =
        (folder.path("model.gguf"), folder.write("text", cases("gpt-2") + "<|im_start|>user</s> end"));
    for source in [DEFAULT_MODEL, "synthetic:tiny"] {
        plateau(&format!("convert {source} --out")).arg(&model).exits(0);
        assert_tokenizes_as_llama_cpp(&model, &text);
        llama_cpp("llama-bench")
            .args(["-p", "8", "-n", "2", "-r", "1", "-t", "1", "-m"])
            .arg(&model)
            .exits(0);
    }
}
