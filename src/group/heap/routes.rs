//! Which ways of moving a heap's data are open.
#![forbid(unsafe_code)]

use super::chunks::{Chunk, Chunks};
use crate::group::Group;
use crate::group::wire::Channel;
use crate::registrar::CommRef;
use crate::sys::nccl::{Properties, is_switched_off, version_text};
use crate::{Error, Result};

/// Why each way of moving a heap's data is closed, with the remedy, or `None` where it is open. It is the same on all
/// ranks, so they can branch on it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Routes {
    /// Zero copy in `ncclSend`, `ncclRecv` and NCCL's ordinary collectives.
    pub why_not_registered: Option<String>,
    /// NCCL's symmetric kernels and its device API.
    pub why_not_window: Option<String>,
    /// `ncclAlltoAll` and `ncclAllGather` by the copy engines.
    pub why_not_copy_engine: Option<String>,
    /// `ncclPutSignal`.
    pub why_not_put: Option<String>,
    /// Copies, loads and stores at the addresses of all [peers](crate::Heap::peer) that were asked for.
    pub why_not_direct: Option<String>,
}

/// What the versions of NCCL and the driver, and NCCL's settings, rule out on this rank. The direct route needs none.
pub(crate) fn ruled_out(nccl: i32, driver: i32, has_zero_cta_policy: bool) -> Routes {
    let since = |oldest: i32, what: &str| {
        let (found, needed) = (version_text(nccl), version_text(oldest));
        (nccl < oldest).then(|| format!("NCCL is {found}, and {what} came with {needed}. Upgrade it."))
    };
    let old_driver = || {
        (driver < 12050)
            .then(|| "NCCL needs a driver for CUDA 12.5 or later for this. Upgrade it.".to_owned())
    };
    let switched_off = ["NCCL_WIN_ENABLE", "NCCL_CUMEM_ENABLE"]
        .into_iter()
        .find(|variable| is_switched_off(variable))
        .map(|variable| format!("{variable}=0 switches off NCCL's windows. Unset it."));
    let window = since(22700, "windows").or(switched_off);
    let policy = (!is_cta_policy_zero().unwrap_or(has_zero_cta_policy)).then(|| {
        "NCCL uses its copy engines only under the CTA policy ZERO. Set NCCL_CTA_POLICY=2, or make the communicator \
         with that policy and say so in the heap's options."
            .to_owned()
    });
    Routes {
        why_not_registered: since(22300, "zero copy within a node"),
        why_not_copy_engine: window
            .clone()
            .or(since(22800, "copy-engine collectives"))
            .or_else(old_driver)
            .or(policy),
        why_not_put: window.clone().or(since(22902, "ncclPutSignal")).or_else(old_driver),
        why_not_window: window,
        why_not_direct: None,
    }
}

/// NCCL cannot be asked. Its variable overrides a communicator's configuration, and is a digit or a list of names.
fn is_cta_policy_zero() -> Option<bool> {
    let value = std::env::var("NCCL_CTA_POLICY").ok()?.to_ascii_uppercase();
    let has = |name| value.split('|').any(|given| given == name);
    match value.as_bytes().first()? {
        digit @ b'0'..=b'2' => Some(*digit == b'2'),
        _ => (has("ZERO") || has("DEFAULT") || has("EFFICIENCY")).then(|| has("ZERO")),
    }
}

/// What this rank finds for its communicator.
fn examine(
    group: &Group,
    chunk: &Chunk,
    slot: usize,
    comm: &CommRef,
    has_zero_cta_policy: bool,
) -> Result<Routes> {
    let driver = group.pool().device().runtime().cuda().driver_version()?;
    let (version, properties) =
        comm.enter().and_then(|entered| Ok((entered.version(), entered.properties()?)))?;
    let mut routes = ruled_out(version, driver, has_zero_cta_policy);
    let copies = comm.why_it_copies(&chunk.part().registrations.chunk)?;
    routes.why_not_registered = routes.why_not_registered.or(copies.map(Into::into));
    let no_window = chunk.window(slot).fallback().map(|cause| format!("{cause}. Use the registered route."));
    let Properties { is_one_domain, has_puts } = properties.unwrap_or_else(|| {
        let is_one_domain = (0..group.size()).all(|rank| group.is_near(rank));
        Properties { is_one_domain, has_puts: is_one_domain }
    });
    let too_far = |is_open: bool| {
        (!is_open).then(|| {
            "NCCL does not report one-sided operations between all ranks of this communicator. Keep it within one \
             NVLink domain, or use NCCL 2.30.7 or later with a network that has RMA and with numRmaCtx above zero."
                .to_owned()
        })
    };
    let has_copy_engines = is_one_domain || has_puts && version >= 23007;
    routes.why_not_copy_engine =
        no_window.clone().or(routes.why_not_copy_engine).or(too_far(has_copy_engines));
    routes.why_not_put = no_window.clone().or(routes.why_not_put).or(too_far(has_puts));
    routes.why_not_window = routes.why_not_window.or(no_window);
    Ok(routes)
}

/// **Collective.** A route is open if it is on every rank. Otherwise all get the cause of the lowest rank that has one.
pub(super) fn agree(
    group: &Group,
    channel: &mut Channel,
    chunks: &Chunks,
    (slot, comm): (Option<usize>, Option<&CommRef>),
    has_zero_cta_policy: bool,
) -> Result<Routes> {
    let empty = || Error::Internal("an empty heap has no routes".into());
    let chunk = chunks.all().values().next().ok_or_else(empty)?;
    let mut unreachable = chunks.all().values().filter_map(|chunk| chunk.part().peers.fallback.as_ref());
    let why_not_direct = unreachable.next().map(|cause| {
        format!("{cause}. Name only near peers in the heap's options, and reach the others through NCCL.")
    });
    let mine = match slot.zip(comm) {
        Some((slot, comm)) => examine(group, chunk, slot, comm, has_zero_cta_policy),
        None => Ok(Routes::default()),
    };
    let causes =
        |it: Routes| [it.why_not_registered, it.why_not_window, it.why_not_copy_engine, it.why_not_put];
    let mine = mine.map(|routes| causes(routes).map(Option::unwrap_or_default));
    let (mine, lengths) = channel.after(mine, |texts| texts.each_ref().map(|text| text.len() as u64))?;
    let mut cause = |route: usize| match lengths.iter().position(|lengths| lengths[route] > 0) {
        _ if slot.is_none() => {
            Ok(Some("no rank named a communicator. Add windows on one, and name it.".into()))
        }
        Some(rank) => channel
            .hear(rank, lengths[rank][route], &mine[route])
            .map(|text| Some(format!("on rank {rank}, {text}"))),
        None => Ok(None),
    };
    Ok(Routes {
        why_not_registered: cause(0)?,
        why_not_window: cause(1)?,
        why_not_copy_engine: cause(2)?,
        why_not_put: cause(3)?,
        why_not_direct,
    })
}
