//! Who may read a source file, and so who may read what the cache makes of it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use serde::Serialize;

const READ: u32 = 0o4;
const SEARCH: u32 = 0o1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum Audience {
    Everyone,
    Group(u32),
    User(u32),
}

impl Audience {
    /// Those whom the modes of a file, and of every folder above it, let read it.
    /// `path` must be free of links.
    pub fn of(path: &Path) -> io::Result<Self> {
        path.ancestors().try_fold(Self::Everyone, |audience, path| {
            let status = fs::metadata(path)?;
            let right = if status.is_dir() { SEARCH } else { READ };
            let allowed = match (status.mode() >> 3 & right != 0, status.mode() & right != 0) {
                (true, true) => Self::Everyone,
                (true, false) => Self::Group(status.gid()),
                (false, _) => Self::this_user(),
            };
            Ok(audience.and(allowed))
        })
    }

    fn this_user() -> Self {
        // SAFETY: the call takes no arguments and cannot fail.
        Self::User(unsafe { libc::geteuid() })
    }

    /// An audience that lies within both.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Everyone, narrower) | (narrower, Self::Everyone) => narrower,
            _ if self == other => self,
            _ => Self::this_user(),
        }
    }

    /// Creates a file that nobody else can read.
    pub fn create(self, path: &Path) -> io::Result<File> {
        let mode = if self == Self::Everyone { 0o666 } else { 0o600 };
        let file = File::options().write(true).create_new(true).mode(mode).open(path)?;
        // If the file cannot be given to the group, it stays this user's alone.
        if let Self::Group(group) = self
            && fchown(&file, None, Some(group)).is_ok()
        {
            let _ = file.set_permissions(Permissions::from_mode(0o640));
        }
        Ok(file)
    }
}
