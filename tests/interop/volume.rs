//! A real ext4 file system in an image file.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::Command,
};

use mq_harness::run;
use tempfile::TempDir;

/// It is unmounted when it is dropped, so drop whatever uses it first.
pub struct Volume {
    home: TempDir,
}

impl Volume {
    pub fn new(mebibytes: u64) -> Self {
        Self::mount(|image| {
            File::create(image).unwrap().set_len(mebibytes << 20).unwrap();
            // No blocks for root alone, and no background work that would change the image.
            run(
                Command::new("mkfs.ext4")
                    .args(["-q", "-b4096", "-m0", "-Elazy_itable_init=0,lazy_journal_init=0"])
                    .arg(image),
                b"",
            )
            .bytes();
        })
    }

    /// What a power cut would leave now: the image holds only what has reached the device.
    pub fn after_power_cut(&self) -> Self {
        Self::mount(|image| {
            drop(
                run(
                    Command::new("cp")
                        .arg("--sparse=always")
                        .arg(self.home.path().join("image"))
                        .arg(image),
                    b"",
                )
                .bytes(),
            )
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join("mounted").join(name)
    }

    fn mount(make_image: impl FnOnce(&Path)) -> Self {
        let home = TempDir::new().unwrap();
        let (image, mounted) = (home.path().join("image"), home.path().join("mounted"));
        make_image(&image);
        std::fs::create_dir(&mounted).unwrap();
        // The journal is committed only when a program syncs.
        run(Command::new("mount").args(["-o", "loop,commit=3600"]).args([image, mounted]), b"")
            .bytes();
        Self { home }
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(self.path("")).status();
    }
}
