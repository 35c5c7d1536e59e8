//! Command lines as reports show them: quoted for a shell, and without secrets or prompts.

use std::path::Path;

/// Options and variables whose names end in one of these have private values.
const PRIVATE_ENDINGS: [&str; 9] =
    ["key", "keys", "token", "secret", "password", "auth", "header", "prompt", "system"];
/// llama.cpp's prompt, system prompt and hub token, curl's header, and the harness's own that hold requests.
const PRIVATE_OPTIONS: [&str; 6] = ["-p", "-sys", "-hft", "-H", "--body", "--load"];
/// Their `-p` names a plugin.
const PROGRAMS_WITH_A_PUBLIC_P: [&str; 2] = ["pytest", "py.test"];

pub fn quote<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::try_join(words).expect("arguments hold no NUL")
}

/// Shells, whose `-c` takes a line of more commands.
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ksh", "ash"];

/// A command as it was typed, for the terminal, and without the values that may be secrets or prompts, for reports.
pub struct CommandLine {
    pub verbatim: String,
    pub redacted: String,
}

impl CommandLine {
    pub fn of(words: Vec<String>) -> Self {
        let verbatim = quote(words.iter().map(String::as_str));
        Self { verbatim, redacted: quote(redact(words.into_iter()).iter().map(String::as_str)) }
    }

    pub fn public(text: String) -> Self {
        Self { verbatim: text.clone(), redacted: text }
    }
}

fn arguments() -> Vec<String> {
    std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect()
}

/// The program may not be on the path, and where it is says nothing to the reader of a report.
fn of_harness(mut words: Vec<String>) -> CommandLine {
    let verbatim = CommandLine::of(words.clone()).verbatim;
    words.splice(..words.len().min(1), ["harness".into()]);
    CommandLine { verbatim, ..CommandLine::of(words) }
}

/// This run's command, as reports have it.
pub fn command_line() -> String {
    of_harness(arguments()).redacted
}

/// This run's command with one of the harness's options set to a new value.
pub fn command_with(option: &str, value: &str) -> CommandLine {
    let arguments = arguments();
    let (own, command) =
        arguments.split_at(arguments.iter().position(|word| word == "--").unwrap_or(arguments.len()));
    let is_replaced = |index: usize| {
        own[index].split('=').next() == Some(option)
            || own[..index].last().is_some_and(|before| before == option)
    };
    let kept = (0..own.len()).filter(|index| !is_replaced(*index)).map(|index| own[index].clone());
    of_harness(kept.chain([option, value].map(String::from)).chain(command.iter().cloned()).collect())
}

/// A line that a shell will run. One that cannot be split into words is hidden whole.
fn redact_line(line: &str) -> String {
    shlex::split(line).map_or("REDACTED".into(), |words| redact(words.into_iter()).join(" "))
}

fn redact(arguments: impl Iterator<Item = String>) -> Vec<String> {
    let is_name = |name: &str| {
        name.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character))
    };
    let is_private = |name: &str| {
        is_name(name) && PRIVATE_ENDINGS.iter().any(|end| name.to_lowercase().ends_with(end))
            || PRIVATE_OPTIONS.contains(&name)
    };
    let (mut hide_next, mut is_p_public, mut is_in_shell, mut is_line_next) = (false, false, false, false);
    let redact_one = |argument: String| {
        let program = argument.rsplit('/').next().unwrap_or_default();
        is_p_public |= PROGRAMS_WITH_A_PUBLIC_P.contains(&program);
        is_in_shell |= SHELLS.contains(&program);
        let takes_line =
            is_in_shell && argument.starts_with('-') && !argument.starts_with("--") && argument.contains('c');
        let is_line =
            std::mem::replace(&mut is_line_next, takes_line) && argument.contains(char::is_whitespace);
        let is_private_option =
            argument.starts_with('-') && is_private(&argument) && !(is_p_public && argument == "-p");
        let hidden = std::mem::replace(&mut hide_next, is_private_option);
        let credentials =
            argument.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1)));
        match (argument.split_once('='), credentials) {
            _ if hidden => "REDACTED".into(),
            _ if is_line => redact_line(&argument),
            (Some((name, _)), _) if is_private(name) => format!("{name}=REDACTED"),
            // Words with spaces between them are a prompt, a script or JSON, unless they name a file.
            _ if argument.contains(['{', '\'', '"'])
                || argument.contains(char::is_whitespace) && !Path::new(&argument).exists() =>
            {
                let option =
                    argument.split_once('=').filter(|(name, _)| name.starts_with('-') && is_name(name));
                option.map_or("REDACTED".into(), |(name, _)| format!("{name}=REDACTED"))
            }
            (_, Some((scheme, host))) => format!("{scheme}://REDACTED@{host}"),
            _ if argument.contains('?') && argument.contains('/') && argument.contains('=') => {
                format!("{}?REDACTED", argument.split('?').next().unwrap_or_default())
            }
            _ => argument,
        }
    };
    arguments.map(redact_one).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_and_prompts_stay_out_of_the_command() {
        let given = "--api-key k --prompt-len 9 --url http://me:pw@host/v1 -- env HF_TOKEN=t run --prompt=hi -p hi -hft t --max-tokens 5";
        let shown = "--api-key REDACTED --prompt-len 9 --url http://REDACTED@host/v1 -- env HF_TOKEN=REDACTED run \
                     --prompt=REDACTED -p REDACTED -hft REDACTED --max-tokens 5";
        assert_eq!(super::redact(given.split(' ').map(String::from)).join(" "), shown);
    }

    #[test]
    fn they_stay_out_of_a_shells_line_and_of_scripts_too() {
        for (given, shown) in [
            ("sh -c 'app --api-key X --port 1'", "sh -c 'app --api-key REDACTED --port 1'"),
            (
                "/bin/bash -lc 'export HF_TOKEN=X; app \"my prompt\"'",
                "/bin/bash -lc 'export HF_TOKEN=REDACTED app REDACTED'",
            ),
            (
                "sh -c 'TOKEN=X app && sh -c \"b --key X\"'",
                "sh -c 'TOKEN=REDACTED app && sh -c b --key REDACTED'",
            ),
            ("sh -c 'app \"X'", "sh -c REDACTED"),
            (
                "python -c \"run('X')\" --set='a X' '{\"k\":\"X\"}'",
                "python -c REDACTED '--set=REDACTED' REDACTED",
            ),
        ] {
            assert_eq!(super::CommandLine::of(shlex::split(given).unwrap()).redacted, shown);
        }
    }

    #[test]
    fn a_pytest_plugin_is_no_secret() {
        let given = "watch -- python -m pytest -p no:cacheprovider";
        assert_eq!(super::redact(given.split(' ').map(String::from)).join(" "), given);
    }
}
