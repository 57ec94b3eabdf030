//! iceoryx2's publish and subscribe, with the settings of its own latency benchmark: the single-threaded service, one
//! port on each side, no history, a queue no longer than is needed, and the next sample borrowed ahead of time.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::sample::Sample;
use iceoryx2::sample_mut_uninit::SampleMutUninit;
use tempfile::TempDir;

use super::channel::{Channel, End};
use super::payload::{self, Payload};

/// A channel of one iceoryx2 service for each direction.
pub struct Iceoryx<const WORDS: usize, const QUEUE: usize = 1> {
    next: Option<SampleMutUninit<ipc::Service, MaybeUninit<Payload<WORDS>>, ()>>,
    borrowed: Option<Sample<ipc::Service, Payload<WORDS>, ()>>,
    publisher: Publisher<ipc::Service, Payload<WORDS>, ()>,
    subscriber: Subscriber<ipc::Service, Payload<WORDS>, ()>,
    _node: Node<ipc::Service>,
    /// Only the harness's end owns the domain. It is dropped last, when the ports have left.
    _domain: Option<Domain>,
}

impl<const WORDS: usize, const QUEUE: usize> Iceoryx<WORDS, QUEUE> {
    fn new(root: &str, end: End, domain: Option<Domain>) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let mut config = Config::default();
        config.global.set_root_path(&Path::new(root.as_bytes())?);
        config.global.prefix = FileName::new(root.rsplit('/').next().unwrap_or(root).as_bytes())?;
        let builder = NodeBuilder::new().config(&config).signal_handling_mode(SignalHandlingMode::Disabled);
        let node = builder.create::<ipc::Service>()?;

        let service = |direction: usize| -> Result<_> {
            let service = node
                .service_builder(&ServiceName::new(["there", "back"][direction])?)
                .publish_subscribe::<Payload<WORDS>>()
                .payload_alignment(Alignment::new(payload::ALIGNMENT).context("the alignment is no power of two")?)
                .max_publishers(1)
                .max_subscribers(1)
                .history_size(0)
                .subscriber_max_buffer_size(QUEUE)
                .enable_safe_overflow(true);
            Ok(service.open_or_create()?)
        };
        let publisher = service(end.outgoing())?.publisher_builder().create()?;
        let subscriber = service(end.incoming())?.subscriber_builder().create()?;
        Ok(Self {
            next: Some(publisher.loan_uninit()?),
            borrowed: None,
            publisher,
            subscriber,
            _node: node,
            _domain: domain,
        })
    }
}

impl<const WORDS: usize, const QUEUE: usize> Channel for Iceoryx<WORDS, QUEUE> {
    /// The descriptor is a pipe that holds the path of the domain.
    fn create() -> Result<(Self, OwnedFd)> {
        let domain = Domain(TempDir::with_prefix("net64-bench-")?);
        let root = domain.0.path().to_str().context("the temporary directory's path is not UTF-8")?.to_owned();
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(root.as_bytes())?;
        Ok((Self::new(&root, End::Harness, Some(domain))?, reader.into()))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        Self::new(&io::read_to_string(File::from(fd))?, End::Partner, None)
    }

    #[inline]
    fn send(&mut self, number: u32) -> Result<()> {
        let mut sample = self.next.take().context("an earlier send failed")?;
        payload::write(sample.payload_mut(), number);
        // SAFETY: the whole payload has just been written.
        let sample = unsafe { sample.assume_init() };
        ensure!(sample.send()? == 1, "the sample reached no subscriber");
        self.borrowed = None;
        self.next = Some(self.publisher.loan_uninit()?);
        Ok(())
    }

    #[inline]
    fn poll(&mut self) -> Result<Option<u32>> {
        let Some(sample) = self.subscriber.receive()? else { return Ok(None) };
        payload::read(self.borrowed.insert(sample).payload()).map(Some)
    }
}

/// A directory for iceoryx2's files, whose name also begins those of its shared memory. Both go when it is dropped.
struct Domain(TempDir);

impl Drop for Domain {
    fn drop(&mut self) {
        let Some(prefix) = self.0.path().file_name() else { return };
        for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            if entry.file_name().as_bytes().starts_with(prefix.as_bytes()) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
