//! Converts GBNF, which vLLM and llama.cpp take, to llguidance's Lark.
//!
//! A rule that leads to no recursion becomes a terminal. The lexer matches those, far faster than the parser would.

use std::{collections::HashMap, iter::Peekable, str::Chars};

use super::text_in_lark;

type Source<'a> = Peekable<Chars<'a>>;

#[derive(PartialEq)]
enum Symbol {
    Name(String),
    Defines,
    /// Already as Lark writes it.
    Lark(String),
}

fn is_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_')
}

pub(super) fn is_gbnf(source: &str) -> bool {
    source.lines().any(|line| line.split_once("::=").is_some_and(|(name, _)| name.trim().chars().all(is_name)))
}

pub(super) fn to_lark(source: &str) -> Result<String, String> {
    let mut rules: Vec<(String, Vec<Symbol>)> = Vec::new();
    let mut symbols = scan(source)?.into_iter().peekable();
    while let Some(symbol) = symbols.next() {
        match (symbol, rules.last_mut()) {
            (Symbol::Name(name), _) if symbols.next_if_eq(&Symbol::Defines).is_some() => rules.push((name, Vec::new())),
            (Symbol::Defines, _) | (_, None) => return Err("each rule must start with a name and `::=`".into()),
            (symbol, Some((_, body))) => body.push(symbol),
        }
    }
    let mut places = HashMap::new();
    for (place, (name, _)) in rules.iter().enumerate() {
        if places.insert(name.as_str(), place).is_some() {
            return Err(format!("the rule {name:.40} is defined twice"));
        }
    }
    let place = |name: &str| places.get(name).copied().ok_or_else(|| format!("there is no rule named {name:.40}"));
    let uses = |body: &[Symbol]| {
        let names = body.iter().filter_map(|symbol| if let Symbol::Name(name) = symbol { Some(name) } else { None });
        names.map(|name| place(name)).collect()
    };
    let regular = regular(&rules.iter().map(|(_, body)| uses(body)).collect::<Result<Vec<_>, _>>()?);
    let rename = |at: usize| format!("{}{at}", if regular[at] { "RULE" } else { "rule" });
    let mut lark = format!("start: {}", rename(place("root")?));
    for (at, (_, body)) in rules.iter().enumerate() {
        lark += &format!("\n{}:", rename(at));
        for symbol in body {
            let word = match symbol {
                Symbol::Name(name) => rename(place(name)?),
                Symbol::Lark(word) => word.clone(),
                Symbol::Defines => unreachable!("no body holds one"),
            };
            lark += &format!(" {word}");
        }
    }
    Ok(lark)
}

/// For each rule, whether it reaches no cycle, given the rules that each uses.
fn regular(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut unresolved: Vec<_> = uses.iter().map(Vec::len).collect();
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        used.iter().for_each(|&rule| users[rule].push(user));
    }
    let mut resolved: Vec<_> = (0..uses.len()).filter(|&rule| unresolved[rule] == 0).collect();
    while let Some(rule) = resolved.pop() {
        for &user in &users[rule] {
            unresolved[user] -= 1;
            resolved.extend((unresolved[user] == 0).then_some(user));
        }
    }
    unresolved.into_iter().map(|count| count == 0).collect()
}

fn scan(source: &str) -> Result<Vec<Symbol>, String> {
    let (mut source, mut symbols) = (source.chars().peekable(), Vec::new());
    while let Some(c) = source.next() {
        let lark = match c {
            '#' => {
                source.find(|&c| c == '\n');
                continue;
            }
            _ if c.is_whitespace() => continue,
            _ if is_name(c) => {
                let rest = std::iter::from_fn(|| source.next_if(|&c| is_name(c)));
                symbols.push(Symbol::Name(std::iter::once(c).chain(rest).collect()));
                continue;
            }
            ':' if source.next() == Some(':') && source.next() == Some('=') => {
                symbols.push(Symbol::Defines);
                continue;
            }
            '"' => text_in_lark(&until('"', &mut source)?.into_iter().map(|(c, _)| c).collect::<String>()),
            '[' => class(&until(']', &mut source)?),
            '{' => format!("{{{}}}", until('}', &mut source)?.into_iter().map(|(c, _)| c).collect::<String>()),
            '.' => "/(?s:.)/".into(),
            '(' | ')' | '|' | '*' | '+' | '?' => c.into(),
            _ => return Err(format!("{c:?} is not expected outside a string")),
        };
        symbols.push(Symbol::Lark(lark));
    }
    Ok(symbols)
}

/// The characters before `end`, each with whether it was escaped.
fn until(end: char, source: &mut Source) -> Result<Vec<(char, bool)>, String> {
    let mut found = Vec::new();
    loop {
        match source.next().ok_or_else(|| format!("a closing {end} is missing"))? {
            '\\' => found.push((unescape(source).ok_or("an escape is malformed")?, true)),
            c if c == end => return Ok(found),
            c => found.push((c, false)),
        }
    }
}

fn unescape(source: &mut Source) -> Option<char> {
    let digits = match source.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        c => return Some(c).filter(char::is_ascii_punctuation),
    };
    char::from_u32(u32::from_str_radix(&source.take(digits).collect::<String>(), 16).ok()?)
}

/// Every member is written by number, since `&&`, `~~` and `[` mean something in a regular expression's class.
fn class(members: &[(char, bool)]) -> String {
    let member = |(at, &(c, escaped)): (usize, &(char, bool))| match c {
        '^' if !escaped && at == 0 => c.into(),
        '-' if !escaped && at > 0 && at + 1 < members.len() => c.into(),
        _ => format!(r"\x{{{:x}}}", u32::from(c)),
    };
    format!("/[{}]/", members.iter().enumerate().map(member).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rules_that_reach_recursion_are_left_to_the_parser() {
        let source = "# sums\nroot ::= sum\nsum ::= one-digit (\"+\\n\"\n  sum)?\none-digit ::= [^a-c-]{1,2}";
        let lark =
            "start: rule0\nrule0: rule1\nrule1: RULE2 ( \"+\\n\" rule1 ) ?\nRULE2: /[^\\x{61}-\\x{63}\\x{2d}]/ {1,2}";
        assert_eq!((is_gbnf(source), to_lark(source)), (true, Ok(lark.into())));
        assert!(!is_gbnf("start: \"::=\""));
    }

    #[test]
    fn mistakes_are_named() {
        for (source, words) in [("a ::= \"x\"", "root"), ("root ::= b", "named b"), ("root ::= \"x", "closing")] {
            assert!(to_lark(source).unwrap_err().contains(words), "{source}");
        }
    }
}
