//! A manifest: a line for each shard, with its tar, its labels, and two numbers for people.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, IoContext, Place, Result, excerpt};
use crate::format::encoding::{self, unmarked};

#[derive(Debug)]
pub(super) struct ShardPaths {
    pub tar: PathBuf,
    pub labels: PathBuf,
}

/// A relative path is sought in the working directory, then in `root`, then beside the manifest.
pub(super) fn read(path: &Path, root: Option<&Path>) -> Result<Vec<ShardPaths>> {
    let folders = [Some(Path::new("")), root, path.parent()];
    let mut shards = Vec::new();
    for (line, number) in read_text(path)?.lines().zip(1..) {
        let refuse = |cause| Error::data(path, Place::Line(number), cause);
        let find = |name: &str| {
            let places = folders.iter().flatten().map(|folder| folder.join(name));
            let found = places.clone().find(|place| place.is_file());
            let found = found.ok_or_else(|| refuse(missing(name, places)))?;
            std::path::absolute(&found).reading(&found)
        };
        match unmarked(line).split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            [tar, labels] | [tar, labels, _, _] => {
                shards.push(ShardPaths { tar: find(tar)?, labels: find(labels)? });
            }
            _ => {
                let fields = "TAR LABELS SAMPLES SECONDS, with no space in a path";
                return Err(refuse(format!("expected {fields}, not {}", excerpt(line))));
            }
        }
    }
    Ok(shards)
}

fn missing(name: &str, places: impl Iterator<Item = PathBuf>) -> String {
    if Path::new(name).is_absolute() {
        return format!("there is no file {name}");
    }
    let absolute = |place| std::path::absolute(&place).unwrap_or(place).display().to_string();
    let mut tried: Vec<_> = places.map(absolute).collect();
    tried.dedup();
    format!("there is no file {name}; it was sought at {}", tried.join(" and "))
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).reading(path)?;
    let (text, _, is_malformed) = encoding::of(&bytes, None).decode(&bytes);
    if is_malformed {
        let line = text.lines().take_while(|line| !line.contains('\u{fffd}')).count() + 1;
        return Err(Error::data(path, Place::Line(line as u64), "not UTF-8; save it as UTF-8"));
    }
    Ok(text.into_owned())
}
