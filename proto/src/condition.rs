//! `when`: a jq test of a call's arguments.

use jaq_core::{
    Compiler, Ctx, Filter, Vars,
    data::JustLut,
    load::{
        Arena, File, Lexer, Loader,
        lex::{StrPart, Tok, Token},
    },
};
use jaq_json::Val;
use serde_json::Value;

/// Without these a test always ends, and sees nothing but the arguments. It runs inside the worker, so its author
/// can still have it ask for too much memory, as by doubling a text forty times.
const FORBIDDEN: &[&str] = &[
    "*=",
    "def",
    "repeat",
    "while",
    "until",
    "recurse",
    "range",
    "combinations",
    "env",
    "$ENV",
    "now",
    "localtime",
    "halt",
    "halt_error",
    "input",
    "inputs",
    "debug",
    "stderr",
    "import",
    "include",
];

/// Fails unless the test gives exactly one `true` or `false`.
pub fn holds(test: &str, arguments: &Value) -> Result<bool, String> {
    let filter = compile(test)?;
    let input = jaq_json::read::parse_single(arguments.to_string().as_bytes()).map_err(|error| error.to_string())?;
    let outputs: Vec<_> =
        filter.id.run((Ctx::<JustLut<Val>>::new(&filter.lut, Vars::new([])), input)).take(2).collect();
    match outputs[..] {
        [Ok(Val::Bool(holds))] => Ok(holds),
        _ => Err("it did not give one `true` or `false`".into()),
    }
}

/// What is wrong with a test, if that can be told without arguments.
pub fn check(test: &str) -> Result<(), String> {
    compile(test).map(drop)
}

fn compile(test: &str) -> Result<Filter<JustLut<Val>>, String> {
    let malformed = || "this is not a jq expression, such as `.amount > 50`".to_owned();
    if test.len() > 1000 {
        return Err("a test may have at most 1,000 bytes".into());
    }
    let tokens = Lexer::new(test).lex().map_err(|_| malformed())?;
    let tokens = flatten(&tokens);
    if let Some(word) = tokens.iter().find(|token| FORBIDDEN.contains(token)) {
        return Err(format!("a test may not use `{word}`, since it has to end and may see only the arguments"));
    }
    // jq multiplies a text by repeating it, so the arguments could ask for any amount of memory. Dividing the left side
    // and negating the right makes anything but numbers an error.
    let mut guarded = test.to_owned();
    for star in tokens.iter().rev().filter(|token| **token == "*") {
        let at = star.as_ptr().addr() - test.as_ptr().addr();
        guarded.replace_range(at..=at, " / 1 * - - ");
    }
    let (test, arena) = (guarded.as_str(), Arena::default());
    let loader = Loader::new(jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs()));
    let modules = loader.load(&arena, File { code: test, path: () }).map_err(|_| malformed())?;
    let compiler = Compiler::default().with_funs(jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs()));
    compiler.compile(modules).map_err(|errors| {
        let name = errors.iter().flat_map(|(_, undefined)| undefined).next().map_or("", |(name, _)| *name);
        format!("jq has no `{name}`; an argument is written with a dot, as `.{name}`")
    })
}

/// In the order of the text, with those inside brackets and strings.
fn flatten<'a>(tokens: &[Token<&'a str>]) -> Vec<&'a str> {
    let inside = |part: &StrPart<&'a str, Token<&'a str>>| {
        if let StrPart::Term(inner) = part { flatten(std::slice::from_ref(inner)) } else { Vec::new() }
    };
    let each = tokens.iter().flat_map(|Token(text, kind)| match kind {
        Tok::Block(inner) => flatten(inner),
        Tok::Str(parts) => parts.iter().flat_map(inside).collect(),
        _ => vec![*text],
    });
    each.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_test_gives_one_boolean_or_fails() {
        let arguments = json!({"amount": 60, "to": ["a@x.example"], "range": 1, "id": 9007199254740993u64});
        assert_eq!(holds(".amount > 50 and .range == 1", &arguments), Ok(true));
        assert_eq!(holds(r#"all(.to[]; endswith("@y.example"))"#, &arguments), Ok(false));
        assert_eq!(holds(".id == 9007199254740992", &arguments), Ok(false));
        for failing in [".amount", ".amount.x > 1", "true, true", "empty"] {
            assert!(check(failing).is_ok() && holds(failing, &arguments).is_err(), "{failing}");
        }
    }

    #[test]
    fn only_numbers_are_multiplied() {
        let arguments = json!({"text": "12", "many": 900000000000000000u64, "a": 3, "b": [2.5]});
        assert_eq!(holds(r#"1 + .a*-.b[0] * 2 == -14 and "*" == "\u002a""#, &arguments), Ok(true));
        for test in [".text * .many > 1", "(.many * .text) > 1"] {
            assert!(check(test).is_ok() && holds(test, &arguments).is_err(), "{test}");
        }
    }

    #[test]
    fn what_might_not_end_or_could_look_around_is_refused() {
        for test in ["def f: f; f", "[repeat(1)] == []", r#""\(env.HOME)" == """#, "halt", ".a >", "amount > 5"] {
            assert!(check(test).is_err(), "{test}");
        }
    }
}
