//! Imports run one way: between the modules of the engine and of the harness, and between the files of each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// All the code of a module, without its tests.
fn code(module: &Path) -> String {
    match module.is_dir() {
        true => modules(module).values().map(|inner| code(inner)).collect(),
        false => {
            fs::read_to_string(module).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().into()
        }
    }
}

fn modules(folder: &Path) -> BTreeMap<String, PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let is_code = |path: &PathBuf| {
        (path.is_dir() || path.extension() == Some("rs".as_ref())) && !path.ends_with("tests.rs")
    };
    paths.filter(is_code).map(|path| (path.file_stem().unwrap().to_str().unwrap().into(), path)).collect()
}

/// The first name of each path that follows `prefix`.
fn names_after<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let first_name = |path: &'a str| {
        path.trim_start().split(|character: char| !character.is_alphanumeric() && character != '_').next()
    };
    let paths = |rest: &'a str| {
        rest.strip_prefix('{').map_or(vec![rest], |list| list.split('}').next().unwrap().split(',').collect())
    };
    let lines =
        code.match_indices(prefix).filter(|(at, _)| !code[..*at].rsplit('\n').next().unwrap().contains("//"));
    lines.flat_map(|(at, _)| paths(&code[at + prefix.len()..])).filter_map(first_name).collect()
}

/// `path` is how the crate names the folder. What is not one of its modules belongs to its `root` file.
fn assert_no_cycle(folder: &Path, path: &str, root: &str) {
    let modules = modules(folder);
    let imports = |name: &String, module: &Path| -> BTreeSet<String> {
        let code = code(module);
        if name == root {
            return modules
                .keys()
                .filter(|inner| code.contains(&format!("use {inner}::")))
                .cloned()
                .collect();
        }
        let siblings = if module.is_dir() { Vec::new() } else { names_after(&code, "super::") };
        let all =
            names_after(&code.replace("$crate", ""), path).into_iter().map(String::from).collect::<Vec<_>>();
        let all =
            all.into_iter().chain(siblings.into_iter().map(String::from)).filter(|import| !import.is_empty());
        all.map(|import| if modules.contains_key(&import) { import } else { root.into() })
            .filter(|import| import != name)
            .collect()
    };
    let mut graph =
        BTreeMap::from_iter(modules.iter().map(|(name, module)| (name.clone(), imports(name, module))));
    while let Some(leaf) =
        graph.iter().find(|(_, imports)| imports.iter().all(|import| !graph.contains_key(import)))
    {
        let leaf = leaf.0.clone();
        graph.remove(&leaf);
    }
    assert!(graph.is_empty(), "a cycle in {path}: {graph:#?}");
    for (name, inner) in modules.iter().filter(|(_, module)| module.join("mod.rs").exists()) {
        assert_no_cycle(inner, &format!("{path}{name}::"), "mod");
    }
}

#[test]
fn there_is_no_cycle() {
    for source in ["engine/src", "harness/src"] {
        assert_no_cycle(&Path::new(env!("CARGO_MANIFEST_DIR")).join(source), "crate::", "lib");
    }
}
