//! The page. `html!` escapes every value in text and in attributes, and only the style sheet bypasses it.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use dunnage::adopt::Summary;
use dunnage::{
    Backing, BufferInfo, HandleTypes, Origin, PoolInfo, PoolSnapshot, RegionSnapshot, RegistrationInfo,
    Snapshot,
};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::layout::{self, Chunk, Label, Largest, Piece, total};
use super::text::{self, count, counted};

/// The most that one page shows, so that a browser opens it at once. All pools share the last three.
const POOLS: usize = 32;
const TABLE_ROWS: usize = 200;
const REGISTRATIONS: usize = 8;
const CHUNKS: usize = 1000;
const CELLS: usize = 12_000;
const BUFFER_ROWS: usize = 5000;

/// As many as the style sheet has.
const COLOURS: usize = 8;

fn size(bytes: usize) -> String {
    text::size(bytes as u128)
}

pub fn render(snapshot: &Snapshot, summary: Option<&Summary>, file: &str) -> String {
    let labels = layout::labels(snapshot.pools.iter().flat_map(|pool| &pool.buffers));
    let pools = Largest::of(&snapshot.pools, POOLS, |pool| reserved(pool));
    let fallbacks = fallbacks(snapshot);
    let chunks = share(CHUNKS, pools.shown.iter().map(|pool| pool.chunks.len()));
    let drawn: usize = pools.shown.iter().map(|pool| pool.chunks.len().min(chunks)).sum();
    let placed: Vec<_> = (pools.shown.iter().map(|pool| layout::place(pool)))
        .map(|(all, strays)| (Largest::of(all, chunks, |chunk| chunk.info.bytes as u128), strays))
        .collect();
    let lists = placed.iter().flat_map(|(chunks, strays)| {
        chunks.shown.iter().map(|chunk| chunk.buffers.len()).chain([strays.len()])
    });
    let page = Page {
        coloured: labels.iter().filter_map(|label| label.text).take(COLOURS).collect(),
        regions: snapshot.regions.iter().map(|region| ((region.pool, region.info.base), region)).collect(),
        cells: (CELLS / drawn.max(1)).min(200),
        buffer_rows: share(BUFFER_ROWS, lists),
    };
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (text::name(file)) " · dunnage report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { main {
                header {
                    p.eyebrow { "dunnage report" }
                    h1 { (text::name(file)) }
                    @if snapshot.simulated { p.notice { "From the simulator, not a GPU." } }
                }
                @if let Some(summary) = summary { (super::adoption::section(summary)) }
                (overview(snapshot, fallbacks.len()))
                (fallback_section(&fallbacks))
                (page.map_heading(&labels, snapshot.pools.is_empty()))
                @for (pool, (chunks, strays)) in pools.shown.iter().zip(&placed) { (page.pool(pool, chunks, strays)) }
                (left_out(&pools, "pool"))
                (page.label_section(&labels))
                (region_section(snapshot))
                (registrar_section(snapshot))
            } }
        }
    };
    markup.into_string() + "\n"
}

/// The longest that each list may be, for all of them to stay within `budget`.
fn share(mut budget: usize, lengths: impl Iterator<Item = usize>) -> usize {
    let mut lengths: Vec<_> = lengths.collect();
    lengths.sort_unstable();
    for (index, &length) in lengths.iter().enumerate() {
        let even = budget / (lengths.len() - index);
        if length > even {
            return even;
        }
        budget -= length;
    }
    usize::MAX
}

fn reserved(pool: &PoolSnapshot) -> u128 {
    pool.chunks.iter().map(|chunk| chunk.bytes as u128).sum()
}

fn pool_name(info: &PoolInfo) -> String {
    info.name
        .as_deref()
        .map_or_else(|| format!("Pool {}", info.id), |name| format!("Pool {}", text::name(name)))
}

fn handle_types(handles: HandleTypes) -> String {
    let all = [(handles.fabric, "fabric"), (handles.fd, "fd"), (handles.legacy_ipc, "legacy IPC")];
    let names: Vec<_> = all.iter().filter(|one| one.0).map(|one| one.1).collect();
    if names.is_empty() { "no handles".into() } else { names.join(" and ") + " handles" }
}

fn label_text(label: Option<&str>) -> String {
    label.map_or("no label".into(), text::name)
}

fn left_out<T>(list: &Largest<T>, noun: &str) -> Markup {
    html! {
        @if list.others > 0 {
            p.note {
                "Only the largest are shown. The snapshot has " (counted(list.others, &format!("more {noun}")))
                ", of " (text::size(list.other_bytes)) "."
            }
        }
    }
}

/// The first column is text, as is each whose heading begins with `<`. The others are numbers.
pub(super) fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<Markup>>) -> Markup {
    let class = |column: usize| (column > 0 && !headings[column].starts_with('<')).then_some("n");
    html! {
        div.scroll { table {
            thead { tr {
                @for (column, heading) in headings.iter().enumerate() {
                    th class=[class(column)] { (heading.trim_start_matches('<')) }
                }
            } }
            tbody {
                @for row in rows {
                    tr { @for (column, cell) in row.iter().enumerate() { td class=[class(column)] { (cell) } } }
                }
            }
        } }
    }
}

pub(super) fn plain(text: impl AsRef<str>) -> Markup {
    html! { (text.as_ref()) }
}

fn hex(number: usize) -> Markup {
    html! { code { (format!("{number:#x}")) } }
}

pub(super) fn figures(class: &str, figures: &[(&str, String)]) -> Markup {
    html! { dl class=(class) { @for (name, value) in figures { div { dt { (name) } dd { (value) } } } } }
}

fn overview(Snapshot { pools, registrars, .. }: &Snapshot, fallbacks: usize) -> Markup {
    let buffers = || pools.iter().flat_map(|pool| &pool.buffers);
    let tiles = [
        ("In buffers", text::size(total(buffers()))),
        ("In chunks", text::size(pools.iter().map(reserved).sum())),
        ("Buffers", count(buffers().count())),
        ("Chunks", count(pools.iter().map(|pool| pool.chunks.len()).sum::<usize>())),
        ("Registrars", count(registrars.len())),
        ("Fallbacks", count(fallbacks)),
    ];
    figures("tiles", &tiles)
}

/// Who took each fallback, by what it is and its reason.
type Fallbacks<'a> = BTreeMap<(&'a str, &'a str), Vec<String>>;

fn fallbacks(snapshot: &Snapshot) -> Fallbacks<'_> {
    let mut all = Fallbacks::new();
    for PoolSnapshot { info, .. } in &snapshot.pools {
        if let Some(reason) = &info.fabric_fallback {
            all.entry(("fd handles in place of fabric", reason)).or_default().push(pool_name(info));
        }
    }
    for registrar in &snapshot.registrars {
        if let Some(reason) = &registrar.fallback {
            all.entry(("Registering has no effect", reason)).or_default().push(text::name(&registrar.name));
        }
    }
    for (name, reason) in &snapshot.fallbacks {
        let title = match name.as_str() {
            "hooks" => "No hooks",
            "gdrcopy" => "Copies without GDRCopy",
            "group_fabric" => "A group without fabric handles",
            "peers" => "Peers that are not mapped",
            "window" => "A workspace without its NCCL window",
            other => other,
        };
        all.entry((title, reason)).or_default();
    }
    all
}

/// The first items, and how many follow.
fn first<T>(items: impl ExactSizeIterator<Item = T>, most: usize, show: impl Fn(T) -> Markup) -> Markup {
    let more = items.len().saturating_sub(most);
    html! {
        @for item in items.take(most) { (show(item)) " " }
        @if more > 0 { span.note { "and " (count(more)) " more" } }
    }
}

fn fallback_section(fallbacks: &Fallbacks) -> Markup {
    html! {
        h2 { "Fallbacks" }
        @if fallbacks.is_empty() { p.note { "The snapshot records none." } }
        (first(fallbacks.iter(), TABLE_ROWS, |((title, reason), takers)| html! {
            div.fallback {
                strong { (text::name(title)) } " "
                (first(takers.iter(), REGISTRATIONS, |taker| html! { span.chip { (taker) } }))
                p { (text::reason(reason)) }
            }
        }))
    }
}

fn chips(registrations: &[RegistrationInfo]) -> Markup {
    // GDRCopy can have many windows in one region.
    let mut holders = BTreeMap::<_, (usize, bool)>::new();
    for one in registrations {
        let (parts, leased) = holders.entry((one.registrar, &one.name)).or_default();
        (*parts, *leased) = (*parts + 1, *leased || one.leased);
    }
    html! {
        @if holders.is_empty() { span.note { "not registered" } }
        (first(holders.into_iter(), REGISTRATIONS, |((_, name), (parts, leased))| html! {
            span.chip.leased[leased] {
                bdi { (text::name(name)) }
                @if parts > 1 { " × " (count(parts)) }
                @if leased { " · leased" }
            }
        }))
    }
}

fn registration_table(registrations: &[RegistrationInfo]) -> Markup {
    let list = Largest::of(registrations, REGISTRATIONS, |one| one.bytes as u128);
    let rows = list.shown.iter().map(|one| {
        let held = match (one.attached, one.leased) {
            (true, true) => "attached, leased",
            (true, false) => "attached",
            (false, true) => "leased",
            (false, false) => "cached",
        };
        vec![
            plain(text::name(&one.name)),
            plain(held),
            plain(size(one.bytes)),
            hex(one.base),
            hex(one.handle),
        ]
    });
    html! {
        @if !registrations.is_empty() { (table(&["Registered with", "<State", "Size", "Address", "Handle"], rows)) }
        (left_out(&list, "registration"))
    }
}

fn region_section(snapshot: &Snapshot) -> Markup {
    let chunks = (snapshot.pools.iter())
        .flat_map(|pool| pool.chunks.iter().map(|chunk| (Some(pool.info.id), chunk.base)))
        .collect::<BTreeSet<_>>();
    let others = snapshot.regions.iter().filter(|region| !chunks.contains(&(region.pool, region.info.base)));
    let list = Largest::of(others, TABLE_ROWS, |region| region.info.bytes as u128);
    let rows = list.shown.iter().map(|RegionSnapshot { info, registrations, .. }| {
        let origin = match info.origin {
            Origin::Foreign => "foreign",
            Origin::Imported => "imported",
            _ => "a former chunk",
        };
        let device = info.device.map_or(String::new(), |device| device.to_string());
        let kind = plain(format!("{}, {origin}", info.kind));
        vec![kind, chips(registrations), plain(size(info.bytes)), plain(device), hex(info.base)]
    });
    html! {
        @if !list.shown.is_empty() {
            h2 { "Regions outside pools" }
            p.note { "Without hooks, a foreign region stays listed after its free, until a lookup or a sweep." }
            div.card { (table(&["Memory", "<Registered with", "Size", "Device", "Address"], rows)) (left_out(&list, "region")) }
        }
    }
}

fn registrar_section(snapshot: &Snapshot) -> Markup {
    let list = Largest::of(&snapshot.registrars, TABLE_ROWS, |registrar| registrar.stats.bytes as u128);
    let headings = [
        "Registrar",
        "Size",
        "Entries",
        "Leased",
        "Hits",
        "Made",
        "Undone",
        "Evicted",
        "Invalidated",
        "Failed",
    ];
    let rows = list.shown.iter().map(|registrar| {
        let stats = registrar.stats;
        let (entries, leased) = (stats.entries as u64, stats.leased as u64);
        let undone = [stats.deregistrations, stats.evictions, stats.invalidations];
        let counts = [entries, leased, stats.hits, stats.registrations]
            .into_iter()
            .chain(undone)
            .chain([stats.failures]);
        [text::name(&registrar.name), size(stats.bytes)]
            .into_iter()
            .chain(counts.map(count))
            .map(plain)
            .collect()
    });
    html! {
        h2 { "Registrars" }
        @if list.shown.is_empty() {
            p.note { "None is open, so nothing is registered." }
        } @else {
            div.card { (table(&headings, rows)) (left_out(&list, "registrar")) }
        }
    }
}

/// What the parts of the memory map share.
struct Page<'a> {
    /// The labels that have a colour of their own.
    coloured: Vec<&'a str>,
    /// By pool and base.
    regions: BTreeMap<(Option<u64>, usize), &'a RegionSnapshot>,
    /// For each chunk.
    cells: usize,
    buffer_rows: usize,
}

impl Page<'_> {
    fn colour(&self, label: Option<&str>) -> String {
        let Some(label) = label else { return "unlabelled".into() };
        self.coloured
            .iter()
            .position(|&known| known == label)
            .map_or("other".into(), |index| format!("c{index}"))
    }

    fn key(&self, label: Option<&str>) -> Markup {
        html! { span.key { i class=(self.colour(label)) {} bdi.note[label.is_none()] { (label_text(label)) } } }
    }

    fn map_heading(&self, labels: &[Label], is_empty: bool) -> Markup {
        html! {
            h2 { "Memory map" }
            @if is_empty {
                p.note { "The snapshot has no pool." }
            } @else {
                p.note {
                    "Each bar is one chunk. Open it for its buffers and registrations. Small buffers are drawn \
                     together, and lower where they leave gaps."
                }
                p.legend {
                    @for &label in &self.coloured { (self.key(Some(label))) }
                    @if labels.iter().filter(|label| label.text.is_some()).count() > COLOURS {
                        span.key { i.other {} span.note { "other labels" } }
                    }
                    @if labels.iter().any(|label| label.text.is_none()) { (self.key(None)) }
                    span.key { i.free {} span.note { "no buffer" } }
                }
            }
        }
    }

    fn pool(&self, pool: &PoolSnapshot, chunks: &Largest<Chunk>, strays: &[&BufferInfo]) -> Markup {
        let PoolSnapshot { info, stats, .. } = pool;
        let backing = match info.backing {
            Backing::Vmm => "VMM memory".into(),
            Backing::MemAlloc => "cuMemAlloc memory".into(),
            Backing::HostNuma(_) => "host NUMA memory".into(),
            other => format!("{other:?}"),
        };
        let mut facts = vec![
            ("In buffers", size(stats.live_bytes)),
            ("Peak in buffers", size(stats.peak_live_bytes)),
            ("In chunks", size(stats.reserved_bytes)),
            ("Peak in chunks", size(stats.peak_reserved_bytes)),
            ("Idle", size(stats.idle_bytes)),
            ("Obtainable", size(stats.obtainable_bytes)),
        ];
        let held = [
            ("Held by graphs", stats.graph_bytes),
            ("Leased", stats.leased_bytes),
            ("Exported", stats.exported_bytes),
        ];
        facts.extend(held.into_iter().filter(|one| one.1 > 0).map(|(name, bytes)| (name, size(bytes))));
        facts.extend(info.limit.map(|limit| ("Limit", size(limit))));
        facts.extend([
            ("Chunks made", count(stats.chunks_created)),
            ("Chunks released", count(stats.chunks_released)),
        ]);
        html! {
            section.card {
                h3 { (pool_name(info)) }
                p.note {
                    "Device " (info.device) " · " (backing) " · " (handle_types(info.handles))
                    @if !info.peers.is_empty() { " · open to " (counted(info.peers.len(), "other device")) }
                }
                (figures("facts", &facts))
                @if pool.chunks.is_empty() { p.note { "It has no chunk." } }
                @for chunk in &chunks.shown { (self.chunk(info.id, chunk)) }
                (left_out(chunks, "chunk"))
                @if !strays.is_empty() {
                    div.fallback {
                        strong { "Not on the map: " (counted(strays.len(), "buffer")) }
                        p {
                            "These are empty, overlap another or lie outside their chunk. The pool changed while \
                             the snapshot was taken, or the file did afterwards."
                        }
                        (self.buffer_table(strays))
                    }
                }
            }
        }
    }

    fn chunk(&self, pool: u64, chunk: &Chunk) -> Markup {
        let Chunk { info, buffers } = chunk;
        let region = self.regions.get(&(Some(pool), info.base));
        let registrations = region.map_or(&[][..], |region| &region.registrations);
        html! {
            details.chunk {
                summary {
                    span.about {
                        strong { "Chunk " (info.number) }
                        span.note {
                            (text::size(total(buffers.iter().copied()))) " of " (size(info.bytes))
                            " in " (counted(buffers.len(), "buffer"))
                        }
                        span.holders { (chips(registrations)) }
                    }
                    span.bar { @for piece in chunk.pieces(self.cells) { (self.piece(&piece)) } }
                }
                p.note { "At " (hex(info.base)) ", " (count(info.bytes)) " bytes." }
                (registration_table(registrations))
                @if !buffers.is_empty() { (self.buffer_table(buffers)) }
            }
        }
    }

    fn piece(&self, Piece { buffers, left, width, height }: &Piece) -> Markup {
        let labels = layout::labels(buffers.iter().copied());
        let (label, bytes) = (labels[0].text, text::size(total(buffers.iter().copied())));
        let title = match (buffers.len(), labels.len()) {
            (1, _) => format!("{}: {bytes} at offset {}", label_text(label), count(buffers[0].offset)),
            (many, 1) => format!("{}: {bytes} in {}", label_text(label), counted(many, "buffer")),
            (many, _) => format!("{} and others: {bytes} in {}", label_text(label), counted(many, "buffer")),
        };
        let [left, wide, high] = [left, width, height].map(|fraction| fraction * 100.0);
        html! {
            i class={ (self.colour(label)) @if buffers.len() > 1 { " many" } } title=(title) style=(format!("left:{left:.2}%;width:{wide:.2}%;height:{high:.0}%")) {
                @if let Some(label) = label.filter(|_| buffers.len() == 1 && *width >= 0.04) { b { (text::name(label)) } }
            }
        }
    }

    fn buffer_table(&self, buffers: &[&BufferInfo]) -> Markup {
        let list = Largest::of(buffers, self.buffer_rows, |buffer| buffer.bytes as u128);
        let rows = list.shown.iter().map(|buffer| {
            let (bytes, offset) = (plain(count(buffer.bytes)), plain(count(buffer.offset)));
            vec![self.key(buffer.label.as_deref()), bytes, offset, hex(buffer.address)]
        });
        html! { (table(&["Buffer", "Bytes", "Offset", "Address"], rows)) (left_out(&list, "buffer")) }
    }

    fn label_section(&self, labels: &[Label]) -> Markup {
        let all = labels.iter().map(|label| label.bytes).sum::<u128>().max(1) as f64;
        let list = Largest::of(labels, TABLE_ROWS, |label| label.bytes);
        let rows = list.shown.iter().map(|label| {
            let part = format!("{:.1}%", label.bytes as f64 / all * 100.0);
            vec![
                self.key(label.text),
                plain(count(label.buffers)),
                plain(text::size(label.bytes)),
                plain(part),
            ]
        });
        html! {
            @if !labels.is_empty() {
                h2 { "Labels" }
                div.card { (table(&["Label", "Buffers", "Size", "Share"], rows)) (left_out(&list, "label")) }
            }
        }
    }
}
