//! Whether this node may start etcd, and on what data.
//!
//! A blank disk does not mean that no cluster exists: the node may have been wiped, and an empty
//! cluster in the old one's place would look healthy to all that trusted it.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

/// How far this node has come in founding its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Founding {
    /// etcd's cluster token, which sets this founding apart from any other with the same secrets.
    #[serde(with = "hex")]
    pub id: [u8; 16],
    /// Recorded once etcd has answered, and before an API server first starts.
    pub complete: bool,
}

#[derive(Clone, Debug)]
pub struct Situation {
    pub founding: Option<Founding>,
    pub has_data: bool,
    pub now: OffsetDateTime,
    pub permit: Range<OffsetDateTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Start a new cluster. Any data here is from an attempt that no client ever wrote to.
    Found,
    Resume(Founding),
    AwaitClock,
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    PermitEnded,
    DataLost,
    DataUnexplained,
}

pub fn decide(situation: &Situation) -> Decision {
    let Situation { founding, has_data, now, permit } = situation;
    match (founding, has_data) {
        (Some(founding @ Founding { complete: true, .. }), true) => Decision::Resume(*founding),
        (Some(Founding { complete: true, .. }), false) => Decision::Refuse(Refusal::DataLost),
        (None, true) => Decision::Refuse(Refusal::DataUnexplained),
        // A clock that is far behind would make any permit look current.
        _ if *now < permit.start => Decision::AwaitClock,
        _ if *now >= permit.end => Decision::Refuse(Refusal::PermitEnded),
        _ => Decision::Found,
    }
}

impl Refusal {
    pub fn explain(self) -> &'static str {
        match self {
            Self::PermitEnded => {
                "this node is blank, and its permit to found a cluster has ended. If the cluster \
                 never existed or is meant to start empty, give the node user-data from `kimg \
                 cluster user-data --found-until TIME`"
            }
            Self::DataLost => {
                "this node has held a cluster, but /var/lib/etcd is empty. Put etcd's data back, \
                 or write the image to the disk again to start afresh"
            }
            Self::DataUnexplained => {
                "/var/lib/etcd holds data, but /var/lib/kimg/node.json is missing. The data is \
                 untouched: put that file back, or write the image to the disk again to start afresh"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use time::Duration;

    use super::Decision::*;
    use super::Refusal::*;
    use super::*;

    #[test]
    fn every_situation_has_its_decision() {
        let begun = Founding { id: [1; 16], complete: false };
        let complete = Founding { complete: true, ..begun };
        let day = |number| OffsetDateTime::UNIX_EPOCH + Duration::days(number);
        let by_permit = [AwaitClock, Found, Refuse(PermitEnded)];
        for (founding, has_data, before_during_and_after_permit) in [
            (None, false, by_permit),
            (None, true, [Refuse(DataUnexplained); 3]),
            (Some(begun), false, by_permit),
            (Some(begun), true, by_permit),
            (Some(complete), false, [Refuse(DataLost); 3]),
            (Some(complete), true, [Resume(complete); 3]),
        ] {
            let at = |now| decide(&Situation { founding, has_data, now, permit: day(1)..day(2) });
            assert_eq!([0, 1, 2].map(day).map(at), before_during_and_after_permit);
        }
    }
}
