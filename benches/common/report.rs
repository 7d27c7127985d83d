//! Tables of medians with their targets, as text and as JSON.

use std::fmt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use dunnage::Device;
use serde::Serialize;

use super::Options;

/// What a table's figures were measured on.
#[derive(Clone, Serialize)]
pub struct Machine {
    cpu: String,
    gpu: Option<String>,
    simulator: bool,
}

impl Machine {
    pub fn of(device: &Device) -> Result<Self> {
        let (cuda, info) =
            (device.context().cuda(), std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let cores = std::thread::available_parallelism()?;
        let simulator = cuda.is_simulated();
        let (card, version) = (cuda.device_name(device.context().ordinal() as i32)?, cuda.driver_version()?);
        Ok(Self {
            cpu: format!("{}, {cores} cores", model.map_or(std::env::consts::ARCH, |(_, name)| name)),
            gpu: (!simulator).then(|| format!("{card}, CUDA {}.{}", version / 1000, version % 1000 / 10)),
            simulator,
        })
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.gpu.as_deref().unwrap_or("the simulator, no GPU"), self.cpu)
    }
}

/// What a figure must be to meet its target.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    Above(f64),
    AtMost(f64),
    Under(f64),
}

impl Bound {
    fn admits(self, value: f64) -> bool {
        match self {
            Self::AtLeast(bound) => value >= bound,
            Self::Above(bound) => value > bound,
            Self::AtMost(bound) => value <= bound,
            Self::Under(bound) => value < bound,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::AtLeast(bound) => write!(f, "at least {bound}"),
            Self::Above(bound) => write!(f, "above {bound}"),
            Self::AtMost(bound) => write!(f, "at most {bound}"),
            Self::Under(bound) => write!(f, "under {bound}"),
        }
    }
}

/// Four significant digits or so, and whole numbers as they are.
fn figure(value: f64) -> String {
    let decimals =
        if value.fract() == 0.0 { 0.0 } else { (3.0 - value.abs().log10().floor()).clamp(0.0, 3.0) };
    format!("{value:.*}", decimals as usize)
}

/// The least, the median and the most.
fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case", tag = "outcome")]
enum Outcome {
    Measured { median: f64, min: f64, max: f64, samples: Vec<f64> },
    Skipped { reason: String },
    Failed { reason: String },
}

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
struct Comparison {
    what: String,
    value: Option<f64>,
    target: Option<Bound>,
    met: Option<bool>,
}

/// Contenders side by side.
#[derive(Serialize)]
pub struct Table {
    title: String,
    machine: Machine,
    rows: Vec<Row>,
    comparisons: Vec<Comparison>,
    notes: Vec<String>,
}

impl Table {
    /// `title` says what the figures are, and their unit.
    pub fn new(title: impl Into<String>, machine: &Machine) -> Self {
        let (title, machine) = (title.into(), machine.clone());
        Self { title, machine, rows: Vec::new(), comparisons: Vec::new(), notes: Vec::new() }
    }

    pub fn row(&mut self, name: impl Into<String>, samples: Vec<f64>) {
        let [min, median, max] = spread(samples.clone());
        let outcome = Outcome::Measured { median, min, max, samples };
        self.rows.push(Row { name: name.into(), outcome });
    }

    pub fn skipped(&mut self, name: impl Into<String>, reason: &anyhow::Error) {
        self.rows
            .push(Row { name: name.into(), outcome: Outcome::Skipped { reason: format!("{reason:#}") } });
    }

    pub fn failed(&mut self, name: impl Into<String>, error: &anyhow::Error) {
        self.rows.push(Row { name: name.into(), outcome: Outcome::Failed { reason: format!("{error:#}") } });
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// A row's median and its samples.
    fn measured(&self, name: &str) -> Option<(f64, &[f64])> {
        match &self.rows.iter().find(|row| row.name == name)?.outcome {
            Outcome::Measured { median, samples, .. } => Some((*median, samples)),
            _ => None,
        }
    }

    /// The median of a row, if it was measured.
    pub fn median(&self, name: &str) -> Option<f64> {
        self.measured(name).map(|(median, _)| median)
    }

    /// The median of what two rows give round by round, which a host that changes its pace disturbs least.
    fn paired(&self, a: &str, b: &str, combine: fn(f64, f64) -> f64) -> Option<f64> {
        let pairs = self.measured(a)?.1.iter().zip(self.measured(b)?.1);
        Some(spread(pairs.map(|(&a, &b)| combine(a, b)).collect())[1])
    }

    /// One row over another.
    pub fn ratio(&self, over: &str, under: &str) -> Option<f64> {
        self.paired(over, under, |over, under| over / under)
    }

    /// One row less another.
    pub fn excess(&self, more: &str, less: &str) -> Option<f64> {
        self.paired(more, less, |more, less| more - less)
    }

    /// Adds a figure worked out from the rows, and judges it if it has a target.
    pub fn compare(&mut self, what: impl Into<String>, value: Option<f64>, target: impl Into<Option<Bound>>) {
        let target = target.into();
        let met = value.zip(target).map(|(value, target)| target.admits(value));
        self.comparisons.push(Comparison { what: what.into(), value, target, met });
    }

    /// Takes out every figure, for timings of the simulator, which say nothing about a GPU.
    pub fn withhold_if_simulated(&mut self) {
        if self.machine.simulator {
            for row in self.rows.iter_mut().filter(|row| matches!(row.outcome, Outcome::Measured { .. })) {
                row.outcome = Outcome::Skipped { reason: "it ran, but the simulator is not timed".into() };
            }
            self.comparisons.clear();
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n  on {}", self.title, self.machine)?;
        let width = self.rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0);
        for Row { name, outcome } in &self.rows {
            write!(f, "  {name:width$}  ")?;
            match outcome {
                Outcome::Measured { median, samples, .. } if samples.len() == 1 => {
                    writeln!(f, "{:>9}", figure(*median))
                }
                Outcome::Measured { median, min, max, samples } => {
                    let [median, min, max] = [*median, *min, *max].map(figure);
                    writeln!(f, "{median:>9}  (median of {}, {min} to {max})", samples.len())
                }
                Outcome::Skipped { reason } => writeln!(f, "no figure: {reason}"),
                Outcome::Failed { reason } => writeln!(f, "FAILED: {reason}"),
            }?;
        }
        for Comparison { what, value, target, met } in &self.comparisons {
            write!(f, "  > {what}: {}", value.map_or_else(|| "not measured".into(), figure))?;
            match target {
                Some(target) => {
                    let verdict = met.map_or("no verdict", |met| if met { "met" } else { "MISSED" });
                    writeln!(f, "; target {target}: {verdict}")
                }
                None => writeln!(f),
            }?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Section {
    Table(Table),
    Skipped(String),
    Failed(String),
}

#[derive(Serialize)]
struct Entry {
    name: String,
    #[serde(flatten)]
    section: Section,
}

/// One run of a benchmark. Tables are printed and saved as they finish, so a run that is cut short keeps them.
#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(skip)]
    options: &'a Options,
    #[serde(skip)]
    unmatched: Vec<String>,
    benchmark: &'static str,
    quick: bool,
    tables: Vec<Entry>,
}

impl<'a> Report<'a> {
    pub fn new(benchmark: &'static str, options: &'a Options) -> Result<Self> {
        let report =
            Self { options, unmatched: Vec::new(), benchmark, quick: options.quick(), tables: Vec::new() };
        if report.quick {
            println!("A quick or unoptimised run: it checks the benchmark, and gives no verdicts.\n");
        }
        report.save()?;
        Ok(report)
    }

    /// Makes the table `name` if the filter lets it through. It is skipped if what it `needs` is an error.
    pub fn table<T>(
        &mut self,
        name: &str,
        needs: Result<T, &anyhow::Error>,
        make: impl FnOnce(T) -> Result<Table>,
    ) -> Result<()> {
        if !self.options.wants(name) {
            self.unmatched.push(name.into());
            return Ok(());
        }
        let mut section = match needs.map(make) {
            Ok(Ok(table)) => Section::Table(table),
            Ok(Err(error)) => Section::Failed(format!("{error:#}")),
            Err(reason) => Section::Skipped(format!("{reason:#}")),
        };
        match &mut section {
            Section::Table(table) => {
                if self.quick {
                    table.comparisons.iter_mut().for_each(|comparison| comparison.met = None);
                }
                println!("{name}: {table}");
            }
            Section::Skipped(reason) => println!("{name}: skipped: {reason}\n"),
            Section::Failed(error) => println!("{name}: FAILED: {error}\n"),
        }
        self.tables.push(Entry { name: name.into(), section });
        self.save()
    }

    fn save(&self) -> Result<()> {
        let Some(path) = &self.options.json else { return Ok(()) };
        std::fs::write(path, serde_json::to_string_pretty(self)? + "\n")
            .with_context(|| format!("writing {}", path.display()))
    }

    /// A failure is an error; a missed target is only reported, as timings vary.
    pub fn finish(self) -> ExitCode {
        if self.tables.is_empty() {
            println!("The filter matches no table of {}: {}.", self.benchmark, self.unmatched.join(", "));
        }
        let failed = self.tables.iter().any(|entry| match &entry.section {
            Section::Table(table) => {
                table.rows.iter().any(|row| matches!(row.outcome, Outcome::Failed { .. }))
            }
            section => matches!(section, Section::Failed(_)),
        });
        if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}
