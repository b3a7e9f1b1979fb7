#pragma once

#include <boost/intrusive/list.hpp>

// An object unlinks itself from these intrusive lists when it is destroyed.
namespace verbsd {

template <typename Tag>
using ListHook =
    boost::intrusive::list_base_hook<boost::intrusive::tag<Tag>,
                                     boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
template <typename T, typename Tag = T>
using List = boost::intrusive::list<T, boost::intrusive::base_hook<ListHook<Tag>>,
                                    boost::intrusive::constant_time_size<false>>;

}  // namespace verbsd
