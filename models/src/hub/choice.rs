//! Which of a repository's files a name such as `Q4_K_M` means.

use crate::files::is_plain_name;
use crate::gguf::shard_names;

/// What llama.cpp takes when it is given no name.
pub(super) const USUAL: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Those that a model can be opened by.
pub(super) fn models(files: &[String]) -> impl Iterator<Item = &String> {
    files.iter().filter(|file| {
        let is_beside_a_model = ["mmproj", "imatrix"].iter().any(|word| file.to_lowercase().contains(word));
        let is_first = !file.contains("-of-0") || shard_names(file).is_some();
        file.ends_with(".gguf") && is_first && !is_beside_a_model && file.split('/').all(is_plain_name)
    })
}

pub(super) fn choose<'a>(files: &'a [String], tag: &str) -> Option<&'a String> {
    let has_tag = |file: &&String| {
        let file = file.to_uppercase();
        file.match_indices(&tag.to_uppercase()).any(|(at, tag)| {
            !file[..at].ends_with(|before: char| before.is_ascii_alphanumeric())
                && file[at + tag.len()..].starts_with(['.', '-'])
        })
    };
    models(files).filter(has_tag).min_by_key(|file| (file.len(), *file))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tag_is_a_whole_word_of_the_first_part() {
        let files = "mmproj-F16.gguf m-BF16.gguf m-UD-Q4_K_M.gguf m-q4_k_m.gguf m-Q6_K_L.gguf Q8_0/m-Q8_0-00002-of-00002.gguf Q8_0/m-Q8_0-00001-of-00002.gguf";
        let files = Vec::from_iter(files.split(' ').map(String::from));
        let chosen = ["F16", "Q4_K_M", "Q6_K", "q8_0"].map(|tag| super::choose(&files, tag));
        assert_eq!(chosen, [None, Some(&files[3]), None, Some(&files[6])]);
    }
}
