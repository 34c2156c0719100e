//! Finds the hardware model that is closest to a captured device.

use fabric::topology_file::{Hardware, MODELS};

use super::host::Device;

/// The PCI device id, which Mellanox cards also show in `hca_type` as `MT` and the id in decimal.
pub fn pci_device(device: &Device) -> Option<u16> {
    device.pci.device.or_else(|| device.hca_type.as_ref()?.strip_prefix("MT")?.parse().ok())
}

/// The model, and whether it is this very card. Failing that it has the card's driver, or it is the generic one.
/// A virtual function has the model of its `card`, since those of several generations share an id.
pub fn closest(device: &Device, card: Option<&Device>) -> (&'static Hardware, bool) {
    let has_links = |model: &&Hardware| device.ports.iter().all(|port| model.links.contains(&device.link(port)));
    if let Some(found) = card.map(|card| closest(card, None)).filter(|(model, _)| has_links(model)) {
        return found;
    }
    let models = || MODELS.iter().map(Hardware::of).filter(has_links);
    let is_exact = |model: &&Hardware| {
        device.pci.vendor.is_none_or(|vendor| vendor == model.pci.vendor)
            && pci_device(device).is_some_and(|id| id == model.pci.device || model.pci_variants.contains(&id))
    };
    let is_kin = |model: &&Hardware| match &device.pci.driver {
        Some(driver) => [&model.pci.driver, &model.identity.kernel_driver].contains(&driver),
        None => false,
    } || device.name.starts_with(&model.name_prefix);
    match models().find(is_exact) {
        Some(model) => (model, true),
        None => (models().find(is_kin).unwrap_or(Hardware::of(&MODELS[0])), false),
    }
}
