"""Priority schemes, trees and samplers."""
