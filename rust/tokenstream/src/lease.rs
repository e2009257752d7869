//! Who is using what in the cache, so that tidying takes nothing from a running job.
//!
//! Each open dataset keeps one locked file in `CACHE/leases`, which lists the versions of source
//! files that it reads. The lock lasts until the last process that has the file open ends, forked
//! workers included, however they end. So a lease needs one descriptor for any number of files.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use crate::cache::{Shelf, Stamp, host, is_draft, unique_name};
use crate::error::Result;
use crate::tasks::{Progress, Workspace, run_each};

pub struct Lease {
    /// `None` in a cache that cannot be written or locked, which is then never tidied.
    file: Option<File>,
    path: PathBuf,
}

impl Lease {
    pub fn new(cache_dir: &Path) -> Self {
        let path = cache_dir.join("leases").join(unique_name());
        Self { file: create_locked(&path).ok(), path }
    }

    /// An empty lease, and the size of each of `sources`. First removes what nobody uses of their
    /// earlier versions, and of killed builds.
    pub(crate) fn take(
        sources: &[impl AsRef<Path> + Sync],
        workspace: &Workspace,
        progress: Progress,
    ) -> Result<(Self, Vec<u64>)> {
        let surveys = run_each(sources, workspace.threads, progress, |source| {
            survey(&workspace.cache_dir, source.as_ref())
        })?;
        let (sizes, mut leftovers): (Vec<_>, Vec<_>) = surveys.into_iter().unzip();
        leftovers.retain(|files| !files.is_empty());

        let folder = workspace.cache_dir.join("leases");
        let lease = Self::new(&workspace.cache_dir);
        // Tidying is best effort: in a shared cache, the files may be someone else's.
        if leftovers.is_empty() {
            let host = host();
            leases(&folder, &host).into_iter().flatten().for_each(|path| drop(if_held(&path)));
        } else if let Some(claimed) = lease.claimed_by_anyone() {
            run_each(&leftovers, workspace.threads, progress, |files| {
                let unused = files.iter().filter(|(version, _)| !claimed.contains(version));
                unused.for_each(|(_, path)| drop(fs::remove_file(path)));
                Ok(())
            })?;
        }
        Ok((lease, sizes))
    }

    /// Whether others can see this lease, which they cannot once the cache has been deleted.
    pub fn is_intact(&self) -> bool {
        self.path.exists()
    }

    /// The versions in all leases of this cache; `None` means that any may be in use.
    pub fn claimed_by_anyone(&self) -> Option<HashSet<u64>> {
        self.file.as_ref().and_then(|_| claims(self.path.parent()?).ok())
    }

    /// Keeps everything of this version of a source from being tidied.
    pub fn claim(&self, version: u64) {
        if let Some(mut file) = self.file.as_ref() {
            let _ = file.write_all(&version.to_le_bytes());
        }
    }

    /// Sends the claims so far to other hosts, which NFS would put off.
    pub fn flush(&self) {
        // Closing any descriptor does that, and costs a local disk nothing.
        drop(self.file.as_ref().map(File::try_clone));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The file stays if a parent or a child still has it open.
        self.file = None;
        let _ = if_held(&self.path);
    }
}

/// A source's size, and the files that no new reader of it needs.
fn survey(cache_dir: &Path, source: &Path) -> Result<(u64, Vec<(u64, PathBuf)>)> {
    let shelf = Shelf::of(cache_dir, source)?;
    // Listed before the stamp is taken, so that none of them is of a later version.
    let mut files = shelf.files_of_this_host();
    let stamp = Stamp::of(source)?;
    let current = shelf.version(stamp);
    files.retain(|(version, path)| *version != current || is_draft(path));
    files.shrink_to_fit();
    Ok((stamp.size, files))
}

/// Takes its name only once it is locked, or it could be mistaken for an abandoned lease.
fn create_locked(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension("new");
    let file = File::options().append(true).create_new(true).open(&draft)?;
    let locked = file.try_lock().map_err(io::Error::from).and_then(|()| fs::rename(&draft, path));
    locked.inspect_err(|_| drop(fs::remove_file(&draft))).map(|()| file)
}

fn leases(folder: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for file in fs::read_dir(folder)? {
        let file = file?;
        if file.file_name().to_str().is_some_and(|n| n.starts_with(prefix) && !n.contains('.')) {
            paths.push(file.path());
        }
    }
    Ok(paths)
}

/// Opens a lease that someone holds, and removes one that nobody does.
fn if_held(path: &Path) -> io::Result<Option<File>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    match file.try_lock_shared() {
        Ok(()) => drop(fs::remove_file(path)),
        Err(TryLockError::WouldBlock) => return Ok(Some(file)),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(None)
}

/// The versions that are in use. An error means that any may be.
fn claims(folder: &Path) -> io::Result<HashSet<u64>> {
    let mut versions = HashSet::new();
    for path in leases(folder, "")? {
        let mut bytes = Vec::new();
        if let Some(mut file) = if_held(&path)? {
            file.read_to_end(&mut bytes)?;
        }
        versions.extend(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    }
    Ok(versions)
}
