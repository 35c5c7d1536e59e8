//! Command lines as reports show them: quoted for a shell, and without secrets or prompts.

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

fn arguments() -> Vec<String> {
    redact(std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()))
}

/// This run's command, without the values that may be secrets or prompts.
pub fn command_line() -> String {
    quote(["harness"].into_iter().chain(arguments().iter().map(String::as_str)))
}

/// The same with one of the harness's options set to a new value.
pub fn command_with(option: &str, value: &str) -> String {
    let arguments = arguments();
    let (own, command) =
        arguments.split_at(arguments.iter().position(|word| word == "--").unwrap_or(arguments.len()));
    let is_replaced = |index: usize| {
        own[index].split('=').next() == Some(option)
            || own[..index].last().is_some_and(|before| before == option)
    };
    let kept = (0..own.len()).filter(|index| !is_replaced(*index)).map(|index| own[index].as_str());
    quote(
        ["harness"].into_iter().chain(kept).chain([option, value]).chain(command.iter().map(String::as_str)),
    )
}

pub fn redact(arguments: impl Iterator<Item = String>) -> Vec<String> {
    let is_private = |name: &str| {
        let is_name =
            name.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character));
        is_name && PRIVATE_ENDINGS.iter().any(|end| name.to_lowercase().ends_with(end))
            || PRIVATE_OPTIONS.contains(&name)
    };
    let (mut hide_next, mut is_p_public) = (false, false);
    let redact_one = |argument: String| {
        is_p_public |= PROGRAMS_WITH_A_PUBLIC_P.contains(&argument.rsplit('/').next().unwrap_or_default());
        let is_private_option =
            argument.starts_with('-') && is_private(&argument) && !(is_p_public && argument == "-p");
        let hidden = std::mem::replace(&mut hide_next, is_private_option);
        let credentials =
            argument.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1)));
        match (argument.split_once('='), credentials) {
            _ if hidden => "REDACTED".into(),
            (Some((name, _)), _) if is_private(name) => format!("{name}=REDACTED"),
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
    fn a_pytest_plugin_is_no_secret() {
        let given = "watch -- python -m pytest -p no:cacheprovider";
        assert_eq!(super::redact(given.split(' ').map(String::from)).join(" "), given);
    }
}
