//! Translates llama.cpp's GBNF to Lark.
//!
//! A rule that reaches no recursion becomes a terminal, which llguidance matches as one regular expression.
//! That is what makes masks quick.

use std::collections::HashMap;

use super::lark::literal;

/// llguidance compiles rules and groups by recursion.
const MAX_RULES: usize = 2000;
/// References, literals and operators. The time to compile grows with their square.
const MAX_PARTS: usize = 5000;
const MAX_NESTING: usize = 32;

type Result<T> = std::result::Result<T, String>;

enum Part<'a> {
    Lark(String),
    Reference(&'a str),
}

/// Appends the rules to `out`, and returns the name of the root.
pub(super) fn translate(source: &str, out: &mut String) -> Result<String> {
    let (mut parser, mut numbers, mut bodies, mut parts) =
        (Parser { rest: source }, HashMap::new(), Vec::new(), 0);
    while parser.peek().is_some() {
        let (name, body) = parser.rule().map_err(|cause| {
            format!("{cause} on line {}", source[..source.len() - parser.rest.len()].split('\n').count())
        })?;
        numbers.insert(name, bodies.len());
        parts += body.len();
        bodies.push(body);
        if bodies.len() > MAX_RULES || parts > MAX_PARTS {
            return Err(format!(
                "it is too large: the limits are {MAX_RULES} rules, and {MAX_PARTS} items and operators"
            ));
        }
    }
    let number =
        |name: &str| numbers.get(name).copied().ok_or_else(|| format!("the rule {name} is not defined"));
    let used = |part: &Part| if let Part::Reference(name) = part { Some(number(name)) } else { None };
    let uses =
        bodies.iter().map(|body| body.iter().filter_map(used).collect()).collect::<Result<Vec<Vec<_>>>>()?;

    let mut is_regular = vec![false; bodies.len()];
    while let Some(rule) =
        (0..uses.len()).find(|rule| !is_regular[*rule] && uses[*rule].iter().all(|used| is_regular[*used]))
    {
        is_regular[rule] = true;
    }
    let name = |rule: usize| if is_regular[rule] { format!("RULE_{rule}") } else { format!("rule_{rule}") };
    for (rule, body) in bodies.into_iter().enumerate() {
        out.extend([name(rule), ":".into()]);
        for part in body {
            out.push(' ');
            out.push_str(&match part {
                Part::Lark(text) => text,
                Part::Reference(used) => name(numbers[used]),
            });
        }
        out.push('\n');
    }
    number("root").map(name)
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    /// The next character that is neither white space nor in a comment.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|character| !"\r\n".contains(character)).trim_start();
        }
        self.rest.chars().next()
    }

    /// Passes `text` if it comes next, with nothing before it.
    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn eat_token(&mut self, text: &str) -> bool {
        self.peek();
        self.eat(text)
    }

    fn take_while(&mut self, wanted: fn(char) -> bool) -> &'a str {
        self.peek();
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.len() - self.rest.trim_start_matches(wanted).len());
        taken
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|character| character.is_ascii_alphanumeric() || "-_".contains(character))
    }

    /// Passes `name ::=`.
    fn head(&mut self) -> Option<&'a str> {
        Some(self.name()).filter(|name| !name.is_empty() && self.eat_token("::="))
    }

    fn rule(&mut self) -> Result<(&'a str, Vec<Part<'a>>)> {
        let (name, mut body) = (self.head().ok_or("expected a name and ::=")?, Vec::new());
        self.alternatives(0, &mut body)?;
        Ok((name, body))
    }

    fn alternatives(&mut self, depth: usize, out: &mut Vec<Part<'a>>) -> Result<()> {
        loop {
            let start = out.len();
            while self.peek().is_some_and(|next| !"|)".contains(next)) && self.clone().head().is_none() {
                self.item(depth, out)?;
            }
            if out.len() == start {
                out.push(Part::Lark(literal("")));
            }
            if !self.eat_token("|") {
                return Ok(());
            }
            out.push(Part::Lark("|".into()));
        }
    }

    fn item(&mut self, mut depth: usize, out: &mut Vec<Part<'a>>) -> Result<()> {
        let (start, lark) = (out.len(), |text: &str| Part::Lark(text.into()));
        let deeper = |depth: usize| {
            (depth < MAX_NESTING)
                .then_some(depth + 1)
                .ok_or(format!("groups nest more than {MAX_NESTING} deep"))
        };
        if self.eat("(") {
            out.push(lark("("));
            self.alternatives(deeper(depth)?, out)?;
            out.push(self.eat_token(")").then(|| lark(")")).ok_or("expected )")?);
        } else {
            out.push(self.atom()?);
        }
        let mut is_repeated = false;
        while let Some(repetition) = self.repetition()? {
            // Lark takes one repetition for each item.
            if std::mem::replace(&mut is_repeated, true) {
                depth = deeper(depth)?;
                out.insert(start, lark("("));
                out.push(lark(")"));
            }
            out.push(Part::Lark(repetition));
        }
        Ok(())
    }

    fn atom(&mut self) -> Result<Part<'a>> {
        let mut text = String::new();
        if self.eat("\"") {
            while !self.eat("\"") {
                text.push(self.character()?);
            }
            Ok(Part::Lark(literal(&text)))
        } else if self.eat("[") {
            text.push_str(if self.eat("^") { "^" } else { "" });
            while !self.eat("]") {
                text += &format!("\\x{{{:x}}}", u32::from(self.character()?));
                if !self.rest.starts_with("-]") && self.eat("-") {
                    text += &format!("-\\x{{{:x}}}", u32::from(self.character()?));
                }
            }
            Ok(Part::Lark(format!("/[{text}]/")))
        } else if self.eat(".") {
            Ok(Part::Lark(r"/.|\n/".into()))
        } else if self.rest.starts_with(['<', '!']) {
            Err("references to tokens are not supported".into())
        } else {
            Some(self.name())
                .filter(|name| !name.is_empty())
                .map(Part::Reference)
                .ok_or("expected an item".into())
        }
    }

    fn repetition(&mut self) -> Result<Option<String>> {
        if let Some(sign) = ["*", "+", "?"].into_iter().find(|sign| self.eat_token(sign)) {
            return Ok(Some(sign.into()));
        }
        if !self.eat_token("{") {
            return Ok(None);
        }
        let count = |parser: &mut Self| parser.take_while(|character| character.is_ascii_digit());
        let least = count(self);
        let most = if self.eat_token(",") { count(self) } else { least };
        let is_valid = !least.is_empty() && self.eat_token("}");
        is_valid.then(|| Some(format!("{{{least},{most}}}"))).ok_or("expected {N}, {N,} or {N,M}".into())
    }

    /// One character of a string or a class.
    fn character(&mut self) -> Result<char> {
        let is_escaped = self.eat("\\");
        let mut characters = self.rest.chars();
        let character = characters.next().ok_or("a string or a class is not closed")?;
        self.rest = characters.as_str();
        let digits = match character {
            _ if !is_escaped => return Ok(character),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            '\\' | '"' | '[' | ']' | '-' => return Ok(character),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(format!("the escape \\{character} is unknown")),
        };
        let (code, rest) = self.rest.split_at_checked(digits).unwrap_or_default();
        let character =
            u32::from_str_radix(code, 16).ok().and_then(char::from_u32).ok_or("an escape is no character")?;
        self.rest = rest;
        Ok(character)
    }
}
