//! How each family of models writes its tool calls and its thinking, as [patterns](super::pattern).
//!
//! To add a format, add a row. Reading, writing and constraining all follow from it, and a template gets the row that
//! reads back what the template writes.

/// A message's calls are `begin`, then `head`, arguments and `tail` for each with `between` between them, then `end`.
#[derive(Debug, PartialEq, Eq)]
pub struct CallFormat {
    pub name: &'static str,
    pub begin: &'static str,
    pub head: &'static str,
    pub arguments: Arguments,
    pub tail: &'static str,
    pub between: &'static str,
    pub end: &'static str,
    /// What models write in place of `begin` and `head`. With [`Arguments::InObject`], it ends before the object.
    pub other_heads: &'static [&'static str],
    /// For templates that do not render calls: they ask for this format if their source has all of these,
    /// with or without backslashes.
    pub signs: &'static [&'static str],
    /// Whether a call may follow thinking that has not been closed.
    pub ends_thinking: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Arguments {
    /// A JSON object.
    Json,
    /// The same, where the whole call is a JSON object too, and is read with its keys in any order.
    InObject,
    Pairs(Pairs),
}

/// Each argument is `open`, its value and `close`, with `separator` between them and `end` after the last.
#[derive(Debug, PartialEq, Eq)]
pub struct Pairs {
    pub open: &'static str,
    pub close: &'static str,
    pub separator: &'static str,
    pub end: &'static str,
    pub values: Values,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Values {
    /// A string is written as it is, and anything else as JSON. Only the tool's schema tells `"7"` from `7`.
    Bare,
    /// The same, but a string may be wrapped in XML's CDATA.
    BareOrCdata,
    Python,
    /// As JSON, but strings stand unescaped between two marks, and keys have no quotes.
    Gemma,
}

const PLAIN: CallFormat = CallFormat {
    name: "",
    begin: "",
    head: "",
    arguments: Arguments::Json,
    tail: "",
    between: "",
    end: "",
    other_heads: &[],
    signs: &[],
    ends_thinking: false,
};

const OBJECT: CallFormat = CallFormat {
    head: r#"{"name": "$name", "arguments": "#,
    arguments: Arguments::InObject,
    tail: "}",
    between: ", ",
    ..PLAIN
};

const fn tags(open: &'static str, close: &'static str, end: &'static str) -> Arguments {
    Arguments::Pairs(Pairs { open, close, separator: "", end, values: Values::Bare })
}

const DSML: CallFormat = CallFormat {
    head: "<｜DSML｜invoke name=\"$name\">\n",
    arguments: tags(
        "<｜DSML｜parameter name=\"$key\" string=\"$is_string\">",
        "</｜DSML｜parameter>\n",
        "</｜DSML｜invoke>\n",
    ),
    ..PLAIN
};

const DEEPSEEK: CallFormat =
    CallFormat { begin: "<｜tool▁calls▁begin｜>", end: "<｜tool▁calls▁end｜>", ..PLAIN };

/// For templates that know no other. An added system message asks for it. Such models tend to borrow Hermes' mark.
pub static FALLBACK: CallFormat =
    CallFormat { name: "JSON (the fallback)", between: "\n", other_heads: &["<tool_call>"], ..OBJECT };

/// Where several fit a template's signs, the first is taken.
pub static CALL_FORMATS: [CallFormat; 33] = [
    CallFormat {
        name: "Qwen XML",
        head: "<tool_call>\n<function=$name>\n",
        arguments: tags("<parameter=$key>\n", "\n</parameter>\n", "</function>\n"),
        tail: "</tool_call>",
        between: "\n",
        other_heads: &["<function=$name>"],
        signs: &["<tool_call>", "<function=", "<parameter="],
        ..PLAIN
    },
    CallFormat {
        name: "Seed XML",
        head: "<seed:tool_call>\n<function=$name>\n",
        arguments: tags("<parameter=$key>", "</parameter>\n", "</function>\n"),
        tail: "</seed:tool_call>",
        between: "\n",
        ..PLAIN
    },
    CallFormat {
        name: "GLM 4.5",
        head: "<tool_call>$name\n",
        arguments: tags("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"),
        between: "\n",
        signs: &["<tool_call>", "<arg_key>"],
        ..PLAIN
    },
    CallFormat {
        name: "GLM 4.7",
        head: "<tool_call>$name",
        arguments: tags("<arg_key>$key</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
        ..PLAIN
    },
    CallFormat {
        name: "Mistral",
        head: "[TOOL_CALLS]$name[ARGS]",
        other_heads: &["[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "[TOOL_CALLS]$name"],
        signs: &["[TOOL_CALLS]", "[ARGS]"],
        ends_thinking: true,
        ..PLAIN
    },
    CallFormat {
        name: "Mistral Nemo",
        begin: "[TOOL_CALLS][",
        end: "]",
        signs: &["[TOOL_CALLS]"],
        ends_thinking: true,
        ..OBJECT
    },
    // Granite 3.1 writes Hermes' mark, though its template asks for its own.
    CallFormat {
        name: "Granite 3",
        begin: "<|tool_call|>[",
        end: "]",
        other_heads: &["<tool_call>"],
        signs: &["<|tool_call|>"],
        ..OBJECT
    },
    CallFormat {
        name: "Hermes",
        head: "<tool_call>\n{\"name\": \"$name\", \"arguments\": ",
        tail: "}\n</tool_call>",
        between: "\n",
        signs: &["</tool_call>", "arguments\""],
        ..OBJECT
    },
    CallFormat {
        name: "Llama 3",
        head: r#"{"name": "$name", "parameters": "#,
        between: "; ",
        other_heads: &["<|python_tag|>"],
        signs: &["<|start_header_id|>ipython", "\"parameters\": "],
        ..OBJECT
    },
    CallFormat {
        name: "Harmony",
        head: "to=functions.$name <|constrain|>json<|message|>",
        between: "<|end|><|start|>assistant<|channel|>commentary ",
        other_heads: &["to=functions.$name$any<|message|>"],
        ..PLAIN
    },
    CallFormat {
        name: "Gemma 4",
        head: "<|tool_call>call:$name{",
        arguments: Arguments::Pairs(Pairs {
            open: "$key:",
            close: "",
            separator: ",",
            end: "}<tool_call|>",
            values: Values::Gemma,
        }),
        ..PLAIN
    },
    CallFormat {
        name: "LFM2",
        begin: "<|tool_call_start|>[",
        head: "$name(",
        arguments: Arguments::Pairs(Pairs {
            open: "$key=",
            close: "",
            separator: ", ",
            end: ")",
            values: Values::Python,
        }),
        between: ", ",
        end: "]<|tool_call_end|>",
        signs: &["List of tools: ", "<|im_start|>"],
        ..PLAIN
    },
    CallFormat {
        name: "DeepSeek R1",
        head: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        tail: "\n```<｜tool▁call▁end｜>",
        between: "\n",
        signs: &["<｜tool▁calls▁begin｜>", "```json"],
        ..DEEPSEEK
    },
    CallFormat {
        name: "DeepSeek V3.1",
        head: "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
        tail: "<｜tool▁call▁end｜>",
        signs: &["<｜tool▁calls▁begin｜>"],
        ..DEEPSEEK
    },
    CallFormat {
        name: "DeepSeek V3.2",
        begin: "<｜DSML｜function_calls>\n",
        end: "</｜DSML｜function_calls>",
        ..DSML
    },
    CallFormat {
        name: "DeepSeek V4", begin: "<｜DSML｜tool_calls>\n", end: "</｜DSML｜tool_calls>", ..DSML
    },
    CallFormat {
        name: "Kimi K2",
        begin: "<|tool_calls_section_begin|>",
        head: "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        tail: "<|tool_call_end|>",
        end: "<|tool_calls_section_end|>",
        signs: &["<|tool_calls_section_begin|>"],
        ..PLAIN
    },
    CallFormat {
        name: "Kimi K3",
        begin: "<|open|>tools<|sep|>",
        head: "<|open|>call tool=\"$name\" index=\"$index\"<|sep|>",
        arguments: tags(
            "<|open|>argument key=\"$key\" type=\"$type\"<|sep|>",
            "<|close|>argument<|sep|>",
            "<|close|>call<|sep|>",
        ),
        end: "<|close|>tools<|sep|>",
        ..PLAIN
    },
    CallFormat {
        name: "MiniMax M1",
        begin: "<tool_calls>\n",
        between: "\n",
        end: "\n</tool_calls>",
        ..OBJECT
    },
    CallFormat {
        name: "MiniMax M2",
        begin: "<minimax:tool_call>\n",
        head: "<invoke name=\"$name\">\n",
        arguments: tags("<parameter name=\"$key\">", "</parameter>\n", "</invoke>\n"),
        end: "</minimax:tool_call>",
        ..PLAIN
    },
    CallFormat { name: "Apriel", begin: "<tool_calls>[", end: "]</tool_calls>", ..OBJECT },
    CallFormat { name: "Nemotron v2", begin: "<TOOLCALL>[", end: "]</TOOLCALL>", ..OBJECT },
    CallFormat { name: "GigaChat", begin: "<|function_call|>", between: "<|function_call|>", ..OBJECT },
    CallFormat { name: "Functionary", head: "<function=$name>", tail: "</function>", ..PLAIN },
    CallFormat {
        name: "Apertus",
        begin: "<|tools_prefix|>[",
        head: "{\"$name\": ",
        tail: "}",
        between: ", ",
        end: "]<|tools_suffix|>",
        ..PLAIN
    },
    CallFormat {
        name: "Command R7B",
        begin: "<|START_ACTION|>[",
        head: "\n    {\"tool_call_id\": \"$index\", \"tool_name\": \"$name\", \"parameters\": ",
        tail: "}",
        between: ",",
        end: "\n]<|END_ACTION|>",
        ..PLAIN
    },
    CallFormat {
        name: "Command R+",
        begin: "Action:\n```json\n[",
        head: "\n    {\n        \"tool_name\": \"$name\",\n        \"parameters\": ",
        tail: "\n    }",
        between: ",",
        end: "\n]```",
        ..PLAIN
    },
    CallFormat {
        name: "Solar",
        begin: "<|tool_calls|>",
        head: "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
        tail: "<|tool_call:end|>",
        ..PLAIN
    },
    CallFormat {
        name: "MiniCPM",
        head: "<function name=\"$name\">",
        arguments: Arguments::Pairs(Pairs {
            open: "<param name=\"$key\">",
            close: "</param>",
            separator: "",
            end: "</function>",
            values: Values::BareOrCdata,
        }),
        between: "\n",
        ..PLAIN
    },
    CallFormat {
        name: "K2 Horizon",
        begin: "<ifm|tool_calls>\n",
        head: "<ifm|tool_call>$name\n",
        arguments: tags(
            "<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>",
            "</ifm|arg_value>\n",
            "</ifm|tool_call>\n",
        ),
        end: "</ifm|tool_calls>",
        ..PLAIN
    },
    CallFormat {
        name: "Hy3",
        begin: "<tool_calls:opensource>\n",
        head: "<tool_call:opensource>$name<tool_sep:opensource>\n",
        arguments: tags(
            "<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>",
            "</arg_value:opensource>\n",
            "</tool_call:opensource>\n",
        ),
        end: "</tool_calls:opensource>",
        ..PLAIN
    },
    CallFormat {
        name: "Muse",
        head: "<atem:function_calls>\n<atem:invoke name=\"$name\">\n",
        arguments: tags("<atem:parameter name=\"$key\">", "</atem:parameter>\n", "</atem:invoke>\n"),
        tail: "</atem:function_calls>",
        ..PLAIN
    },
    CallFormat {
        name: "Inkling",
        head: "<|content_invoke_tool_json|>{\"name\":\"$name\",\"args\":",
        tail: "}",
        between: "<|end_message|><|message_model|>",
        other_heads: &["$id<|content_invoke_tool_json|>{\"name\":\"$name\",\"args\":"],
        ..PLAIN
    },
];

/// An answer is `open`, thinking, `close` and `next_message`, if it thinks; and then `before_content` and its content,
/// or `before_calls` and its calls.
#[derive(Debug, PartialEq, Eq)]
pub struct ThinkingFormat {
    /// A template has this format if this is in its source, or in what it renders.
    pub sign: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    pub next_message: &'static str,
    pub before_content: &'static str,
    pub before_calls: &'static str,
    /// In place of `before_content`, for content that calls will follow.
    pub before_preamble: &'static str,
    /// All the markup that may stand around content and calls. It is left out of the answer.
    pub framing: &'static [&'static str],
}

const fn marks(open: &'static str, close: &'static str) -> ThinkingFormat {
    ThinkingFormat {
        sign: close,
        open,
        close,
        next_message: "",
        before_content: "",
        before_calls: "",
        before_preamble: "",
        framing: &[],
    }
}

/// It is also looked for in the answers of models whose templates know of no thinking.
pub static THINK_TAGS: ThinkingFormat = ThinkingFormat { sign: "think>", ..marks("<think>", "</think>") };

/// The first whose sign a template has is taken.
pub static THINKING_FORMATS: [ThinkingFormat; 14] = [
    marks("[THINK]", "[/THINK]"),
    marks("<|channel>thought\n", "<channel|>"),
    ThinkingFormat {
        sign: "<|channel|>",
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        next_message: "<|start|>assistant",
        before_content: "<|channel|>final<|message|>",
        before_calls: "<|channel|>commentary ",
        before_preamble: "<|channel|>commentary<|message|>",
        framing: &[
            "<|end|>",
            "<|start|>assistant",
            "<|channel|>final$any<|message|>",
            "<|channel|>commentary",
            "<|channel|>analysis",
            "<|message|>",
        ],
    },
    marks("<seed:think>", "</seed:think>"),
    marks("<mm:think>", "</mm:think>"),
    marks("<ifm|think>", "</ifm|think>"),
    marks("<think:opensource>", "</think:opensource>"),
    marks("<|inner_prefix|>", "<|inner_suffix|>"),
    ThinkingFormat {
        framing: &["[END FINAL RESPONSE]"],
        ..marks("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
    },
    ThinkingFormat {
        framing: &["<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"],
        ..marks("<|START_THINKING|>", "<|END_THINKING|>")
    },
    ThinkingFormat {
        sign: "<|begin|>assistant<|think|>",
        next_message: "<|begin|>assistant",
        before_content: "<|content|>",
        before_preamble: "<|content|>",
        framing: &["<|end|>", "<|begin|>assistant", "<|content|>"],
        ..marks("<|think|>", "<|end|>")
    },
    ThinkingFormat {
        before_content: "<|open|>response<|sep|>",
        framing: &["<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"],
        ..marks("<|open|>think<|sep|>", "<|close|>think<|sep|>")
    },
    ThinkingFormat {
        sign: "to=self<|message|>",
        next_message: "<|start|>assistant",
        before_content: " to=user<|message|>",
        before_calls: " to=$name<|message|>",
        before_preamble: " to=commentary<|message|>",
        framing: &["<|eom|>", "<|start|>assistant", "to=$name<|message|>"],
        ..marks(" to=self<|message|>", "<|eom|>")
    },
    ThinkingFormat {
        sign: "<|content_thinking|>",
        next_message: "<|message_model|>",
        before_content: "<|content_text|>",
        before_calls: "$name",
        before_preamble: "<|content_text|>",
        framing: &["<|end_message|>", "<|message_model|>", "<|content_text|>"],
        ..marks("<|content_thinking|>", "<|end_message|>")
    },
];
