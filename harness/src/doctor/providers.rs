//! The installed libibverbs, and the providers that it is told to load.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::elf::Object;
use super::inventory::entries;
use super::loader::Loader;
use super::{Fault, Kind};

pub const SONAME: &str = "libibverbs.so.1";

/// The provider for each kernel driver, by the start of the driver's name.
const PROVIDERS: [(&str, &str); 23] = [
    ("bnxt", "bnxt_re"),
    ("cxgb4", "cxgb4"),
    ("efa", "efa"),
    ("erdma", "erdma"),
    ("hfi1", "hfi1verbs"),
    ("hns", "hns"),
    ("i40e", "irdma"),
    ("ib_mthca", "mthca"),
    ("ib_qib", "ipathverbs"),
    ("ice", "irdma"),
    ("ionic", "ionic"),
    ("irdma", "irdma"),
    ("iw_cxgb4", "cxgb4"),
    ("mana", "mana"),
    ("mlx4", "mlx4"),
    ("mlx5", "mlx5"),
    ("be2net", "ocrdma"),
    ("ocrdma", "ocrdma"),
    ("qed", "qedr"),
    ("rdma_rxe", "rxe"),
    ("rxe", "rxe"),
    ("siw", "siw"),
    ("vmw_pvrdma", "vmw_pvrdma"),
];

/// The name of the provider that goes with a kernel driver.
pub fn for_kernel_driver(driver: &str) -> Option<&'static str> {
    PROVIDERS.iter().find(|(start, _)| driver.starts_with(start)).map(|&(_, provider)| provider)
}

/// The libibverbs that a program gets by default.
#[derive(Clone, Debug, Serialize)]
pub struct Installation {
    pub path: PathBuf,
    /// The N of the `libNAME-rdmavN.so` that it loads.
    pub provider_abi: Option<u32>,
    /// The directory of its driver files.
    pub configuration: Option<PathBuf>,
    pub providers: Vec<Provider>,
    #[serde(skip)]
    provider_directory: Option<PathBuf>,
    #[serde(skip)]
    object: Object,
}

/// A provider that libibverbs is told to load.
#[derive(Clone, Debug, Serialize)]
pub struct Provider {
    pub name: String,
    /// The driver file or the environment variable that names it.
    pub named_in: String,
    #[serde(flatten)]
    pub state: State,
}

/// Whether libibverbs could load a provider.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum State {
    Loadable {
        path: PathBuf,
    },
    Missing,
    /// The only file is for another libibverbs.
    WrongAbi {
        path: PathBuf,
    },
    Unloadable {
        path: PathBuf,
        needs: String,
    },
}

impl Installation {
    pub fn find(loader: &Loader) -> Option<Self> {
        let doctor = env::current_exe().ok().and_then(|path| Object::read(&path).ok());
        let object = loader.find(SONAME, &doctor.iter().collect::<Vec<_>>())?;
        // The directories are fixed when libibverbs is built, and no function tells them.
        let image = fs::read(&object.path).ok()?;
        let strings = || image.split(|&byte| byte == 0).filter_map(|bytes| str::from_utf8(bytes).ok());
        let patterns = || strings().filter_map(|text| text.strip_suffix(".so")?.split_once("%s-rdmav"));
        let mut installation = Self {
            path: object.path.clone(),
            provider_abi: patterns().find_map(|(_, abi)| abi.parse().ok()),
            configuration: strings()
                .find(|text| text.starts_with('/') && text.ends_with("/libibverbs.d"))
                .map(Into::into),
            providers: Vec::new(),
            provider_directory: patterns().find_map(|(start, _)| start.strip_suffix("/lib")).map(Into::into),
            object,
        };
        if installation.provider_abi.is_some() {
            let named = named_providers(installation.configuration.as_deref()).into_iter();
            let examine = |(name, named_in): (String, String)| {
                let state = installation.state_of(&name, loader);
                Provider { name, named_in, state }
            };
            installation.providers = named.map(examine).collect();
        }
        Some(installation)
    }

    /// The file that libibverbs loads for a provider. A name may also be the start of an absolute path.
    pub fn file_of(&self, name: &str) -> String {
        let abi = self.provider_abi.map_or("N".into(), |abi| abi.to_string());
        format!("{}{abi}.so", stem(name))
    }

    pub fn state_of(&self, name: &str, loader: &Loader) -> State {
        let file = self.file_of(name);
        let beside = self.provider_directory.as_ref().and_then(|directory| Object::read(&directory.join(&file)).ok());
        if let Some(provider) = beside.or_else(|| loader.find(&file, &[&self.object])) {
            let dependencies = loader.dependencies(&provider, &[(SONAME, &self.object)]);
            return match dependencies.iter().find_map(|dependency| dependency.lack()) {
                Some(needs) => State::Unloadable { path: provider.path, needs },
                None => State::Loadable { path: provider.path },
            };
        }
        let directories = self.provider_directory.iter().cloned().chain(loader.directories());
        let mut others = directories.map(|directory| directory.join(stem(name))).filter_map(|start| {
            let mut files = entries(start.parent()?).into_iter().filter(|path| path.exists() && !path.ends_with(&file));
            files.find(|path| path.to_string_lossy().starts_with(&*start.to_string_lossy()))
        });
        others.next().map_or(State::Missing, |path| State::WrongAbi { path })
    }

    /// The entries that make libibverbs say `couldn't load driver`.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        self.providers.iter().filter_map(|Provider { name, named_in, state }| {
            let file = self.file_of(name);
            let same_build = format!("install the providers that were built with {}", self.path.display());
            let (kind, cause, cure) = match state {
                State::Loadable { .. } => return None,
                State::Missing => (
                    Kind::StaleDriverFile,
                    format!("it names the provider {name}, but {file} is not installed"),
                    "remove that entry, or install the provider; `fakeverbs quiet` hides the warning".into(),
                ),
                State::WrongAbi { path } => (
                    Kind::ProviderAbi,
                    format!("libibverbs loads {file}, but the provider {name} is {}, of another ABI", path.display()),
                    same_build,
                ),
                State::Unloadable { path, needs } => {
                    (Kind::ProviderAbi, format!("{} can't be loaded: it needs {needs}", path.display()), same_build)
                }
            };
            Some(Fault::new(kind, named_in, cause, cure))
        })
    }
}

/// A provider's file, up to its ABI number.
fn stem(name: &str) -> String {
    format!("{}{name}-rdmav", if name.starts_with('/') { "" } else { "lib" })
}

/// Each provider that libibverbs would try to load, with where it is named.
fn named_providers(configuration: Option<&Path>) -> Vec<(String, String)> {
    let mut named = Vec::new();
    let variables = ["RDMAV_DRIVERS", "IBV_DRIVERS"].into_iter();
    if let Some((variable, list)) = variables.filter_map(|name| Some((name, env::var(name).ok()?))).next() {
        let names = list.split([':', ';']).filter(|name| !name.is_empty());
        named.extend(names.map(|name| (name.to_owned(), variable.to_owned())));
    }
    for file in configuration.map(entries).unwrap_or_default().into_iter().filter(|path| path.is_file()) {
        // A carriage return is part of the name, as it is to libibverbs.
        for line in String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).split('\n') {
            let mut words = line.split([' ', '\t']).filter(|word| !word.is_empty());
            if let (Some("driver"), Some(name)) = (words.next(), words.next()) {
                named.push((name.to_owned(), file.display().to_string()));
            }
        }
    }
    named
}
