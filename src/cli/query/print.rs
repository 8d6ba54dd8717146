//! Prints an answer as its rows arrive.

use std::io::{BufWriter, Write};

use anyhow::Result;
use itertools::Itertools;
use serde_json::value::RawValue;

use crate::query::{Answer, Row, Rows};

/// A table's columns are as wide as this many first rows need.
const ROWS_MEASURED: usize = 1000;
const WIDEST_COLUMN: usize = 60;
const COLUMNS: [&str; 5] = ["BOX", "ID", "KEY", "VALUE", "DOCUMENT"];

/// An error leaves the JSON unfinished, so that no program can take it for the whole answer.
pub async fn json(answer: Answer, is_find: bool, by_box: bool) -> Result<()> {
    let out = &mut BufWriter::with_capacity(64 << 10, std::io::stdout());
    write!(out, "{{")?;
    if !answer.gaps.is_empty() {
        let gaps = serde_json::to_string(&answer.gaps)?;
        write!(out, r#""partial":true,"missing":{gaps},"#)?;
    }
    if by_box {
        write!(out, r#""boxes":["#)?;
    }
    for (index, rows) in answer.streams.into_iter().enumerate() {
        if by_box {
            let comma = if index == 0 { "" } else { "," };
            let name = serde_json::to_string(&answer.boxes[index])?;
            write!(out, "{comma}\n{{\"name\":{name},")?;
        }
        json_rows(out, rows, is_find).await?;
        write!(out, "}}")?;
    }
    writeln!(out, "{}", if by_box { "\n]}" } else { "" })?;
    Ok(out.flush()?)
}

async fn json_rows(out: &mut impl Write, mut rows: Rows, is_find: bool) -> Result<()> {
    write!(out, r#""{}":["#, if is_find { "docs" } else { "rows" })?;
    let mut separator = "\n";
    while let Some(row) = rows.next().await? {
        out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
        match is_find {
            true => serde_json::to_writer(&mut *out, &row.doc),
            false => serde_json::to_writer(&mut *out, &row),
        }
        .map_err(std::io::Error::from)?;
    }
    Ok(write!(out, "\n]")?)
}

pub async fn table(answer: Answer) -> Result<()> {
    let mut table = Table {
        out: BufWriter::new(std::io::stdout()),
        waiting: Vec::new(),
        widths: None,
    };
    for mut rows in answer.streams {
        while let Some(row) = rows.next().await? {
            table.waiting.push(cells(row));
            if table.waiting.len() == ROWS_MEASURED {
                table.print()?;
            }
        }
    }
    if table.widths.is_none() && table.waiting.is_empty() {
        writeln!(table.out, "No rows.")?;
    } else {
        table.print()?;
    }
    for gap in &answer.gaps {
        writeln!(table.out, "PARTIAL, without {}", gap.boxes())?;
    }
    Ok(table.out.flush()?)
}

fn cells(row: Row) -> [String; 5] {
    let text = |json: Option<Box<RawValue>>| json.map(|json| Box::<str>::from(json).into());
    // JSON has its control characters escaped already.
    let escaped = |id: String| match id.contains(char::is_control) {
        true => format!("{id:?}"),
        false => id,
    };
    let database = row.database.as_deref().map(String::from);
    [
        database,
        row.id.map(escaped),
        text(row.key),
        text(row.value),
        text(row.doc),
    ]
    .map(Option::unwrap_or_default)
}

struct Table<W> {
    out: W,
    waiting: Vec<[String; 5]>,
    widths: Option<[usize; 5]>,
}

impl<W: Write> Table<W> {
    fn print(&mut self) -> std::io::Result<()> {
        let widths = *self.widths.get_or_insert_with(|| {
            let header = std::array::from_fn(|column| {
                let is_used = self.waiting.iter().any(|row| !row[column].is_empty());
                if is_used { COLUMNS[column] } else { "" }.to_owned()
            });
            self.waiting.insert(0, header);
            std::array::from_fn(|column| {
                let lengths = self.waiting.iter().map(|row| row[column].chars().count());
                lengths.max().unwrap_or_default().min(WIDEST_COLUMN)
            })
        });
        for row in self.waiting.drain(..) {
            let used = row
                .iter()
                .zip(widths)
                .filter(|(cell, width)| *width > 0 || !cell.is_empty());
            let line = used
                .map(|(cell, width)| format!("{cell:width$}"))
                .join("   ");
            writeln!(self.out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
