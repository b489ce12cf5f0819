//! What is generated from the command line: shell completions, and the flag reference.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::{Arg, Command};
use clap_complete::Shell;

const PREFACE: &str = "\
# Flags

This page is generated from the command line by `cargo run -- flags > docs/flags.md`, and a test keeps it current.
A flag overrides its variable. [Migrating](migrating.md#launcher-flags) has the other flags of TGI and vLLM.
";

pub fn print_completions(shell: Shell, mut command: Command) -> Result<()> {
    // The generator panics if it cannot write, so it gets a buffer and not the pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "shardfleet", &mut script);
    Ok(stdout().write_all(&script)?)
}

pub fn print_flags(mut command: Command) -> Result<()> {
    command.build();
    let mut page = format!("{PREFACE}\n## Every command\n{}", table(flags(&command)));
    let serve: Vec<_> = command.find_subcommand("serve").into_iter().flat_map(flags).map(row).collect();
    for subcommand in subcommands(&command) {
        section(&mut page, subcommand, "shardfleet", if subcommand.get_name() == "serve" { &[] } else { &serve });
    }
    Ok(stdout().write_all(page.as_bytes())?)
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help")
}

fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| !flag.is_hide_set() && flag.get_id() != "help")
}

/// Flags whose rows are among those of `serve` are only named.
fn section(page: &mut String, command: &Command, parent: &str, serve: &[String]) {
    let name = format!("{parent} {}", command.get_name());
    *page += &format!("\n## {name}\n\n{}.\n", command.get_about().map(ToString::to_string).unwrap_or_default());
    let own = flags(command).filter(|flag| !(flag.is_global_set() && flag.get_help_heading() == Some("Logs")));
    let (shared, own): (Vec<_>, Vec<_>) = own.partition(|flag| serve.contains(&row(flag)));
    let mut headings = vec![None];
    for heading in own.iter().map(|flag| flag.get_help_heading()) {
        if !headings.contains(&heading) {
            headings.push(heading);
        }
    }
    for heading in headings {
        page.extend(heading.map(|heading| format!("\n### {heading}\n")));
        *page += &table(own.iter().copied().filter(|flag| flag.get_help_heading() == heading));
    }
    if !shared.is_empty() {
        let names: Vec<_> = shared.iter().map(|flag| format!("`{}`", spelling(flag))).collect();
        *page += &format!("\nAs for [serve](#shardfleet-serve): {}.\n", names.join(", "));
    }
    subcommands(command).for_each(|subcommand| section(page, subcommand, &name, serve));
}

fn table<'a>(flags: impl Iterator<Item = &'a Arg>) -> String {
    let rows: String = flags.map(row).collect();
    if rows.is_empty() { rows } else { format!("\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n{rows}") }
}

fn spelling(flag: &Arg) -> String {
    flag.get_long().map_or_else(|| value_name(flag), |long| format!("--{long}"))
}

fn value_name(flag: &Arg) -> String {
    flag.get_value_names().and_then(<[_]>::first).map_or(flag.get_id().as_str().to_uppercase(), ToString::to_string)
}

fn row(flag: &Arg) -> String {
    let takes_value = flag.get_action().takes_values();
    let mut usage = spelling(flag);
    if takes_value && !flag.is_positional() {
        let is_optional = flag.get_num_args().is_some_and(|count| count.min_values() == 0);
        usage += &if is_optional { format!(" [{}]", value_name(flag)) } else { format!(" {}", value_name(flag)) };
    }
    let aliases = flag.get_visible_aliases().into_iter().flatten().map(|alias| format!("--{alias}"));
    let names = [usage].into_iter().chain(flag.get_short().map(|short| format!("-{short}"))).chain(aliases);
    let names: Vec<_> = names.map(|name| format!("`{name}`")).collect();

    // Where clap does not know the variable or the default, the help gives it in brackets.
    let mut help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let variable = take_note(&mut help, " [env: ").or(flag.get_env().map(|name| name.display().to_string()));
    let known = flag.get_default_values().first().filter(|_| takes_value).map(|value| value.display().to_string());
    let default = take_note(&mut help, " [default: ").or(known);
    let values = flag.get_possible_values().into_iter().filter(|value| takes_value && !value.is_hide_set());
    let values: Vec<_> = values.map(|value| format!("`{}`", value.get_name())).collect();
    if !values.is_empty() {
        help += &format!(". One of {}", values.join(", "));
    }
    if flag.is_required_set() {
        help += ". Required";
    }
    let cells = [names.join(", "), variable.map(|name| format!("`{name}`")).unwrap_or_default()];
    let cells = cells.into_iter().chain([default.unwrap_or_default(), help]).map(|cell| cell.replace('|', "\\|"));
    format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
}

fn take_note(help: &mut String, opening: &str) -> Option<String> {
    let (before, rest) = help.split_once(opening)?;
    let (note, after) = rest.split_once(']')?;
    let note = note.to_owned();
    *help = format!("{before}{after}");
    Some(note)
}
