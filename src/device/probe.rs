//! Finding out what a device gives, by trying it.

use super::Gpu;
use crate::Result;
use crate::sys::cuda::{AllocationProp, CudaResult, FabricHandle, Location, abi};
use crate::sys::vmm::Physical;
use crate::sys::{CudaError, RelaxedCapture};

impl Gpu {
    pub(crate) fn ordinal(&self) -> i32 {
        self.context.ordinal() as i32
    }

    /// A device attribute; zero if the driver is too old to know it.
    pub(crate) fn attribute(&self, attribute: i32) -> Result<i32> {
        match self.context.cuda().device_attribute(self.ordinal(), attribute) {
            Err(error) if error.code == CudaError::INVALID_VALUE => Ok(0),
            value => Ok(value?),
        }
    }

    pub(crate) fn claims(&self, attribute: i32) -> Result<bool> {
        Ok(self.attribute(attribute)? != 0)
    }

    /// The other devices that can reach this one's memory.
    pub(crate) fn peers(&self) -> Result<Vec<i32>> {
        let cuda = self.context.cuda();
        let mut peers = Vec::new();
        for other in (0..cuda.device_count()?).filter(|&other| other != self.ordinal()) {
            if cuda.can_access_peer(other, self.ordinal())? {
                peers.push(other);
            }
        }
        Ok(peers)
    }

    /// Why memory at `location` cannot have fabric handles, or `None` if it can. The attribute proves nothing, so
    /// this creates, exports and imports once. Running out of memory is an error, and is not remembered.
    pub(crate) fn fabric_refusal(&self, location: Location) -> Result<Option<String>> {
        if let Some((_, refusal)) = self.fabric.lock().iter().find(|known| known.0 == location) {
            return Ok(refusal.clone());
        }
        let refusal = if self.claims(abi::ATTRIBUTE_FABRIC)? {
            let _current = self.context.enter()?;
            let _relaxed = RelaxedCapture::new(&**self.context.cuda())?;
            match self.try_fabric(location) {
                Ok(()) => None,
                Err(error) if error.code == CudaError::OUT_OF_MEMORY => return Err(error.into()),
                Err(error) if error.code == CudaError::NOT_PERMITTED => {
                    Some(format!("{error}: this process has no IMEX channel"))
                }
                Err(error) => {
                    Some(format!("{error}: the device claims fabric handles, but IMEX is not working"))
                }
            }
        } else {
            Some(
                "the device or its driver has no fabric handles (IMEX needs Hopper or later and CUDA 12.3)"
                    .into(),
            )
        };
        self.fabric.lock().push((location, refusal.clone()));
        Ok(refusal)
    }

    /// The smallest memory at `location` that has a fabric handle, and that handle.
    pub(crate) fn fabric_sample(&self, location: Location) -> CudaResult<(FabricHandle, Physical)> {
        let cuda = self.context.cuda();
        let prop = AllocationProp::new(location, abi::HANDLE_FABRIC | abi::HANDLE_POSIX_FD, false);
        let physical = Physical::create(cuda, cuda.granularity(&prop)?, &prop)?;
        Ok((physical.export_fabric()?, physical))
    }

    fn try_fabric(&self, location: Location) -> CudaResult {
        let (handle, _sample) = self.fabric_sample(location)?;
        Physical::import_fabric(self.context.cuda(), &handle).map(drop)
    }
}
