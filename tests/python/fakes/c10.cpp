// Exceptions with the names and the constructor of PyTorch's, and a caller that catches them as PyTorch does.
#include <memory>
#include <stdexcept>
#include <string>

namespace c10 {
template <class T> class LazyValue;

class Error : public std::exception {
    std::string message_;

public:
    Error(std::string message, std::shared_ptr<const LazyValue<std::string>> backtrace, const void *caller);
    const char *what() const noexcept override;
};

Error::Error(std::string message, std::shared_ptr<const LazyValue<std::string>>, const void *) : message_(message) {}
const char *Error::what() const noexcept { return message_.c_str(); }

class OutOfMemoryError : public Error {
    using Error::Error;
};

// So that the library has that class's tables.
void run_out() { throw OutOfMemoryError("", nullptr, nullptr); }
}

// Gives the class and the message of what was thrown, or NULL.
extern "C" const char *allocate(void *(*alloc)(size_t, int, void *), size_t bytes, int device, void *stream, void **out) {
    static std::string caught;
    try {
        *out = alloc(bytes, device, stream);
        return nullptr;
    } catch (const c10::OutOfMemoryError &error) {
        return (caught = std::string("OutOfMemoryError: ") + error.what()).c_str();
    } catch (const c10::Error &error) {
        return (caught = std::string("Error: ") + error.what()).c_str();
    }
}
