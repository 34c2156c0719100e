//! Reads the output of `ibv_devinfo -v`, which has the limits and MTUs that sysfs lacks.

use super::host::Device;

/// Files each line of `text` under its device or port. Returns whether it mentions any of `devices`.
pub fn apply(text: &str, devices: &mut [Device]) -> bool {
    let (mut device, mut port) = (None, None);
    for line in text.lines() {
        let (label, rest) = line.split_once(':').unwrap_or((line, ""));
        let (label, value) = (label.trim(), rest.split_whitespace().next().unwrap_or_default());
        match label {
            "hca_id" => (device, port) = (devices.iter().position(|device| device.name == value), None),
            "port" => port = value.parse::<u8>().ok(),
            _ => {}
        }
        let Some(device) = device.map(|index| &mut devices[index]) else { continue };
        let attributes = match port {
            None => Some(&mut device.devinfo),
            Some(number) => device.ports.iter_mut().find(|port| port.number == number).map(|port| &mut port.devinfo),
        };
        attributes.map(|attributes| attributes.insert(label.to_owned(), value.to_owned()));
    }
    devices.iter().any(|device| !device.devinfo.is_empty())
}
