//! The WGS84 ellipsoid, and three ways to name a place on it: by latitude and longitude, in metres from the Earth's
//! centre (ECEF), and in metres from some other place.

use std::str::FromStr;

use glam::{DMat3, DVec3};

/// The radius at the equator, in metres.
const A: f64 = 6_378_137.0;

/// The radius at the poles, in metres.
const B: f64 = A * (1.0 - 1.0 / 298.257_223_563);

/// The square of the eccentricity.
const E2: f64 = 1.0 - (B * B) / (A * A);

/// A place in degrees north and east, and metres above the ellipsoid.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Geodetic {
    pub latitude: f64,
    pub longitude: f64,
    pub height: f64,
}

impl Geodetic {
    pub fn to_ecef(self) -> DVec3 {
        let up = self.up();
        let across = A / (1.0 - E2 * up.z * up.z).sqrt();
        up * (DVec3::new(across, across, across * (1.0 - E2)) + self.height)
    }

    /// Converts a point that is at least 1,000 km from the Earth's centre. On the polar axis the longitude is zero.
    pub fn of_ecef(point: DVec3) -> Self {
        // Bowring's method: each round finds the latitude from the nearest point of the ellipse, and that from the
        // latitude.
        let from_axis = point.x.hypot(point.y);
        let z = point.z;
        let mut latitude = z.atan2(from_axis * (1.0 - E2));
        for _ in 0..4 {
            let (sin, cos) = (B * latitude.sin()).atan2(A * latitude.cos()).sin_cos();
            latitude = (z + E2 * A * A / B * sin.powi(3)).atan2(from_axis - E2 * A * cos.powi(3));
        }
        let (sin, cos) = latitude.sin_cos();
        let height = from_axis * cos + z * sin - A * (1.0 - E2 * sin * sin).sqrt();
        Self { latitude: latitude.to_degrees(), longitude: point.y.atan2(point.x).to_degrees(), height }
    }

    fn up(self) -> DVec3 {
        let (sin_lat, cos_lat) = self.latitude.to_radians().sin_cos();
        let (sin_lon, cos_lon) = self.longitude.to_radians().sin_cos();
        DVec3::new(cos_lat * cos_lon, cos_lat * sin_lon, sin_lat)
    }
}

/// Parses a latitude and a longitude, such as `46.5,8.0`.
impl FromStr for Geodetic {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let degrees = |text: &str, limit: f64| text.trim().parse().ok().filter(|degrees: &f64| degrees.abs() <= limit);
        if let Some((north, east)) = text.split_once(',')
            && let Some(latitude) = degrees(north, 90.0)
            && let Some(longitude) = degrees(east, 180.0)
        {
            return Ok(Self { latitude, longitude, height: 0.0 });
        }
        Err("give degrees north, within 90, and east, within 180, such as 46.5,-8")
    }
}

/// A local frame of reference, in metres east, north and up (ENU) from some place.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    origin: DVec3,
    axes: DMat3,
}

impl Frame {
    pub fn at(place: Geodetic) -> Self {
        let (sin, cos) = place.longitude.to_radians().sin_cos();
        let up = place.up();
        let east = DVec3::new(-sin, cos, 0.0);
        Self { origin: place.to_ecef(), axes: DMat3::from_cols(east, up.cross(east), up) }
    }

    pub fn to_local(&self, point: DVec3) -> DVec3 {
        self.axes.transpose() * (point - self.origin)
    }

    pub fn to_ecef(&self, local: DVec3) -> DVec3 {
        self.origin + self.axes * local
    }
}

/// Which way is up from a point, and how high it is.
///
/// The simulation uses this in place of [`Geodetic`], because square roots give the same bits on every machine and
/// sines do not. Below 3 km the heights agree within a centimetre.
#[derive(Clone, Copy, Debug)]
pub struct Vertical {
    pub up: DVec3,
    pub height: f64,
}

impl Vertical {
    pub fn at(point: DVec3) -> Self {
        let gradient = point * DVec3::new(1.0 / (A * A), 1.0 / (A * A), 1.0 / (B * B));
        let scale = gradient.dot(point).sqrt();
        let inverse_length = gradient.length_recip();
        Self { up: gradient * inverse_length, height: (scale - 1.0) * scale * inverse_length }
    }

    /// Returns a level square of points around `centre`, `step` apart, with `each_side` rows on each side of the
    /// centre.
    pub fn grid(centre: DVec3, step: f64, each_side: i32) -> impl Iterator<Item = DVec3> {
        let (across, along) = centre.normalize_or(DVec3::Z).any_orthonormal_pair();
        let offsets = move || (-each_side..=each_side).map(move |number| f64::from(number) * step);
        offsets().flat_map(move |x| offsets().map(move |y| centre + across * x + along * y))
    }
}
