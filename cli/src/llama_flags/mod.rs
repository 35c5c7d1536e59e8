//! Rewrites a command line and an environment that were made for llama-server.
//!
//! Nothing of llama-server's is passed over in silence: it works, is said to have no effect, or is refused by
//! name. Other long flags are left for clap to refuse.

mod table;

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use table::{FLAGS, LACKING, Meaning};

const PREFIX: &str = "LLAMA_ARG";

/// A flag or a variable, as it was given.
struct Setting {
    name: String,
    row: usize,
    value: Option<OsString>,
}

pub(super) fn translate(
    mut arguments: Vec<OsString>,
    environment: impl Iterator<Item = (OsString, OsString)>,
) -> Result<Vec<OsString>> {
    if arguments.get(1).is_none_or(|command| command != "serve") {
        return Ok(arguments.into_iter().map(long_form).collect());
    }
    let (given, own) = read_flags(arguments.split_off(2))?;
    let mut settings = Vec::new();
    if !own.iter().any(|flag| flag == "-h" || flag == "--help") {
        for (name, value) in environment {
            settings.extend(read_variable(&name.to_string_lossy(), value)?);
        }
    }
    let models = Vec::from_iter(given.iter().filter(|flag| Some(topic(flag.row)) == row_of("--model")));
    ensure!(
        models.windows(2).all(|pair| pair[0].value == pair[1].value),
        "more than one model is given, and a server has one; start a server for each"
    );
    // The command line overrides the environment.
    settings.retain(|setting| given.iter().all(|flag| topic(flag.row) != topic(setting.row)));
    settings.extend(given);
    arguments.extend(rewrite(&settings)?.into_iter().chain(own));
    Ok(arguments)
}

/// clap would read llama.cpp's `-np` as `-n p`, and `-hf` as a wish for help.
fn long_form(argument: OsString) -> OsString {
    let spelled = |spellings: &&str| {
        argument.len() > 2 && spellings.split(' ').any(|flag| argument == flag && !flag.starts_with("--"))
    };
    let later = |spellings: &'static str| {
        spellings.split(' ').skip_while(|flag| argument != *flag).find(|flag| flag.starts_with("--"))
    };
    FLAGS.iter().map(|row| row.0).find(spelled).and_then(later).map_or(argument, Into::into)
}

/// Rows that say the same thing in different ways have the same topic.
fn topic(row: usize) -> usize {
    if matches!(FLAGS[row].2, Meaning::Repository) {
        row_of("--model").expect("it is in the table")
    } else {
        row
    }
}

fn row_of(flag: &str) -> Option<usize> {
    FLAGS.iter().position(|(spellings, ..)| spellings.split(' ').any(|spelling| spelling == flag))
}

fn is_switch(meaning: &Meaning) -> bool {
    matches!(meaning, Meaning::Switch(_) | Meaning::IdleSwitch | Meaning::HubSwitch(_) | Meaning::Refused(_))
}

/// Returns what the table knows, and the other arguments.
fn read_flags(arguments: Vec<OsString>) -> Result<(Vec<Setting>, Vec<OsString>)> {
    let (mut settings, mut own, mut arguments) = (Vec::new(), Vec::new(), arguments.into_iter().peekable());
    while let Some(argument) = arguments.next() {
        let text = argument.to_str().unwrap_or_default();
        let (name, attached) =
            text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
        let Some(row) = row_of(&name.replace('_', "-")) else {
            let is_word = |rest: &str| rest.len() > 1 && rest.bytes().all(|byte| byte.is_ascii_alphabetic());
            ensure!(!name.strip_prefix('-').is_some_and(is_word), "{name} is not supported");
            let positive = name.replace('_', "-").replacen("--no-", "--", 1);
            ensure!(
                !LACKING.iter().any(|start| positive.starts_with(start)),
                "{name} is a flag of llama-server's, and is not supported here"
            );
            own.push(argument);
            continue;
        };
        let value = match &FLAGS[row].2 {
            meaning if is_switch(meaning) => None,
            Meaning::IdleEither => {
                attached.or_else(|| arguments.next_if(|next| !next.as_encoded_bytes().starts_with(b"-")))
            }
            _ => {
                Some(attached.or_else(|| arguments.next()).with_context(|| format!("{name} needs a value"))?)
            }
        };
        settings.push(Setting { name: name.into(), row, value });
    }
    Ok((settings, own))
}

fn read_variable(name: &str, value: OsString) -> Result<Option<Setting>> {
    let short = name.strip_prefix(PREFIX).unwrap_or(name);
    let find = |short: &str| {
        FLAGS.iter().position(|(_, variables, _)| variables.split(' ').any(|other| other == short))
    };
    let setting = |row, value| Setting { name: name.into(), row, value };
    // The shell's own `_`, and others that start so, are nobody's here.
    match find(short).filter(|_| !name.starts_with('_') && !name.is_empty()) {
        None if name.starts_with(PREFIX) => bail!("{name} is set, and is not supported"),
        None => Ok(None),
        Some(row) if !is_switch(&FLAGS[row].2) => Ok(Some(setting(row, Some(value)))),
        Some(_) if ["0", "false", "off", "disabled"].iter().any(|word| value == *word) => {
            Ok(find(&format!("_NO{short}")).map(|row| setting(row, None)))
        }
        Some(row) => Ok(Some(setting(row, None))),
    }
}

fn rewrite(settings: &[Setting]) -> Result<Vec<OsString>> {
    let (mut arguments, mut idle, mut kv_types) = (Vec::new(), Vec::new(), BTreeMap::new());
    let (mut repository, mut file) = (None, None);
    for (index, Setting { name, row, value }) in settings.iter().enumerate() {
        let value = value.clone().unwrap_or_default();
        let (text, joined) = (value.to_string_lossy().into_owned(), |flag: &str| {
            [flag.into(), value.clone()].join("=".as_ref())
        });
        match FLAGS[*row].2 {
            Meaning::Count(_) if text == "-1" => {}
            Meaning::Same(flag) | Meaning::Count(flag) => arguments.push(joined(flag)),
            Meaning::Switch(ours) => arguments.extend(ours.iter().map(Into::into)),
            Meaning::OneOf(_) if settings[index + 1..].iter().any(|later| later.row == *row) => {}
            Meaning::OneOf(choices) => {
                let names = || Vec::from_iter(choices.iter().map(|choice| choice.0)).join(" or ");
                let choice = choices.iter().find(|choice| choice.0 == text);
                let (_, ours) = choice
                    .with_context(|| format!("{name} {text} is not supported; it can be {}", names()))?;
                arguments.extend(ours.iter().map(Into::into));
            }
            Meaning::IdleSwitch | Meaning::IdleValue | Meaning::IdleEither => idle.push(name.as_str()),
            Meaning::Repository => repository = Some((name, text)),
            Meaning::RepositoryFile => file = Some((name, text)),
            Meaning::KvType if ["f32", "f16", "bf16", "q8_0"].contains(&text.as_str()) => {
                kv_types.insert(*row, text);
            }
            Meaning::KvType => bail!("{name} {text} is not supported; it can be f16 or q8_0"),
            Meaning::HubValue(variable) => set_variable(variable, &text),
            Meaning::HubSwitch(variable) => set_variable(variable, "1"),
            Meaning::Refused(advice) => bail!("{name} is not supported: {advice}"),
        }
    }
    // Keys and values have one type here, so it is the more exact of the two.
    match kv_types.values().filter(|name| *name == "q8_0").count() {
        0 => {}
        1 => eprintln!(
            "keys and values have one type here, so q8_0 has no effect unless both -ctk and -ctv give it"
        ),
        _ => arguments.push("--kv-type=q8_0".into()),
    }
    match (repository, file) {
        (Some((_, repository)), Some((_, file))) => arguments
            .push(format!("--model=hf:{}/{file}", repository.split(':').next().unwrap_or_default()).into()),
        (Some((_, repository)), None) => arguments.push(format!("--model=hf:{repository}").into()),
        (None, Some((name, _))) => bail!("{name} needs --hf-repo"),
        (None, None) => {}
    }
    if !idle.is_empty() {
        eprintln!("no effect on this server: {}", idle.join(", "));
    }
    Ok(arguments)
}

fn set_variable(name: &str, value: &str) {
    // SAFETY: the command line is read before any other thread is started.
    unsafe { std::env::set_var(name, value) };
}
